local lk = require "lockstep"
local nn, dist = lk.nn, lk.dist

local Branches = nn.Module:extend("Branches")

function Branches:init()
  self.a, self.b = nn.Parameter(lk.ones({})), nn.Parameter(lk.ones({}))
end

function Branches:forward(uses_b)
  return uses_b and self.a * self.b or self.a * 2
end

-- Every rank uses a. Rank 1 also uses b, on odd steps.
local function check(model, count_users)
  for step = 1, 4 do
    model:zero_grad()
    model(dist.rank() == 1 and step % 2 == 1):backward()
    local users = count_users()
    assert(users.a == 2, "a is not counted once for each rank")
    assert(users.b == step % 2, ("in step %d, the count of b is %d"):format(step, users.b))
  end
end

return lk.repro {
  title = "A second map of used parameters goes stale",
  source = "https://github.com/pytorch/pytorch/pull/65380",
  symptom = [[A hand-written reducer marks used parameters in one map, and copies the marks to a second that it sums
    over the ranks. Only the first is cleared, so a parameter that was used once counts as used for ever.]],
  fix = "Keep one map, as DDP does with find_unused_parameters. ddp:used_map() shows it.",
  ranks = 2,

  faulty = function()
    local model, shared = Branches():to(dist.device()), lk.zeros({ 2 }, { dtype = "int32", device = dist.device() })
    check(model, function()
      local used = { model.a.grad ~= nil, model.b.grad ~= nil }
      shared:copy_(shared:maximum(lk.tensor(used, { dtype = "int32", device = shared.device })))
      local totals = dist.all_reduce(shared:clone()):tolist()
      return { a = totals[1], b = totals[2] }
    end)
  end,
  expect = "in step 2, the count of b is 1",

  right = function()
    local ddp = nn.DDP(Branches():to(dist.device()), { find_unused_parameters = true })
    check(ddp, function() return ddp:used_map() end)
  end,
}
