-- lockstep chores.lua POOL SPELL FIRST STRIDE STARVED_RANK: as steps.lua, for what a script does around its steps. A
-- chore that fails must leave the weights as they were, and work when it is done again.
local expect = require("support.expect")
local lk = require("lockstep")
local trail = require("survive.trail")

local dist, nn = lk.dist, lk.nn
local pool, spell, first, stride, starved = arg[1], arg[2], tonumber(arg[3]), tonumber(arg[4]), tonumber(arg[5])
local begin_shortage, end_shortage = require("survive.memory.shortage")(pool, spell)

local x = lk.randn({ 2, 3 })

local function loss(model, inputs)
  return model(inputs):square():mean()
end

local CHORES = {
  function(run)
    run.model = nn.DDP(run.module)
  end,
  function(run)
    assert(dist.verify({ model = run.model, loss = loss, batch = { x }, quiet = true }), "WRONG GRADIENTS")
  end,
  function(run)
    run.optimizer:zero_grad()
    run.model:join(function()
      for _ = 0, dist.rank() do
        loss(run.model, x):backward()
      end
    end, { optimizer = run.optimizer })
  end,
  function(run)
    run.optimizer:step()
  end,
  function(run)
    dist.save_checkpoint("checkpoint", { model = run.model, optimizer = run.optimizer, note = { "kept" } })
  end,
  function(run)
    assert(dist.load_checkpoint("checkpoint", { model = run.model, optimizer = run.optimizer }).note[1] == "kept")
  end,
  function()
    assert(dist.all_gather_object({ rank = dist.rank(), x = x })[1].rank == 0)
  end,
}

--- Returns the weights, and whether the shortage was felt.
local function do_chores(position)
  lk.manual_seed(1)
  local module = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
  local run, failures = { module = module, optimizer = lk.optim.AdamW(module:parameters(), { lr = 0.1 }) }, 0
  lk.empty_cache()
  if position and dist.rank() == starved then
    begin_shortage(position)
  end
  for i = 1, #CHORES do
    local worked, problem = pcall(CHORES[i], run)
    if not worked then
      failures = failures + 1 + end_shortage()
      if not tostring(problem):find("memory") then
        print(dist.rank() == starved and "UNNAMED CAUSE" or "")
        error(problem, 0)
      elseif dist.world_size() > 1 then
        error(problem, 0) -- the peers may have finished the chore, or be anywhere in it
      end
      CHORES[i](run)
    end
  end
  failures = failures + end_shortage()
  local weights = {}
  for i, parameter in ipairs(module:parameters()) do
    weights[i] = parameter:tolist()
  end
  return weights, failures > 0
end

local expected = do_chores()
for position = first, math.maxinteger, stride do
  trail(position)
  local weights, was_felt = do_chores(position)
  local same, difference = pcall(expect.close, expected, weights, 1e-6)
  assert(same, "WRONG WEIGHTS: " .. tostring(difference))
  if dist.all_reduce(lk.tensor(was_felt and 1 or 0)):item() == 0 then
    break
  end
end
