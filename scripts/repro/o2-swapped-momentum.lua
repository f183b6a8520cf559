local lk = require "lockstep"
local nn, optim, dist = lk.nn, lk.optim, lk.dist

local Pair = nn.Module:extend("Pair")

function Pair:init(first, second)
  self[first] = nn.Parameter(lk.zeros({}))
  self[second] = nn.Parameter(lk.zeros({}))
end

local function step(model, opt)
  opt:zero_grad()
  lk.add(model.query, 10 * model.key):backward()
  opt:step()
end

local function check(edit_state)
  local before, after = Pair("query", "key"):to(dist.device()), Pair("key", "query"):to(dist.device())
  local settings = { lr = 0.1, momentum = 0.9 }
  local old, new = optim.SGD(before:parameters(), settings), optim.SGD(after:parameters(), settings)
  step(before, old)
  local state = old:state_dict()
  edit_state(state)
  after:load_state_dict(before:state_dict())
  new:load_state_dict(state)
  step(after, new)
  assert(math.abs(after.query:item() + 0.29) < 1e-6, ("query is %.2f, not -0.29"):format(after.query:item()))
end

return lk.repro {
  title = "Two layers swap their momentum when a run resumes",
  symptom = [[Two assignments in init have changed places since the run was saved. The weights load by name, but
    optimizer state that is matched by position goes to the other layer, and the shapes agree.]],
  fix = "An optimizer's state keeps its parameters' names, and loading follows them.",

  faulty = function()
    check(function(state) state.param_groups[1].param_names = nil end)
  end,
  expect = "query is -1.10",

  right = function()
    check(function() end)
  end,
}
