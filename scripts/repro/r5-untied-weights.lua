local lk = require "lockstep"
local nn, optim, dist = lk.nn, lk.optim, lk.dist

-- y = w * w * x with w = 3 and x = (1, 3), so the gradient is 12, and a step of 0.1 gives 1.8.
local function check(restore)
  local model = nn.Sequential(nn.Linear(1, 1, { bias = false }), nn.Linear(1, 1, { bias = false }))
  model[2].weight = model[1].weight
  model[1].weight:detach():fill_(3)

  local path = os.tmpname()
  lk.save(path, model:to(dist.device()):state_dict())
  restore(model, lk.load(path, { device = dist.device() }))
  os.remove(path)

  local ddp = nn.DDP(model)
  ddp(lk.tensor({ 1 + 2 * dist.rank() }, { device = dist.device() })):backward()
  optim.SGD(ddp:parameters(), { lr = 0.1 }):step()
  for name, weight in pairs(ddp:state_dict()) do
    assert(math.abs(weight:item() - 1.8) < 1e-6, ("%s is %.1f, not 1.8"):format(name, weight:item()))
  end
end

return lk.repro {
  title = "Tied weights come apart when they are loaded",
  source = "https://github.com/huggingface/accelerate/issues/993",
  symptom = [[A weight that two layers share is saved under both names. Making a new parameter from each name gives
    the right outputs at first, but each copy then gets only half of the gradient.]],
  fix = "load_state_dict copies into the parameters that the model has, so ties survive.",
  ranks = 2,

  faulty = function()
    check(function(model, saved)
      model[1].weight = nn.Parameter(saved["0.weight"])
      model[2].weight = nn.Parameter(saved["1.weight"])
    end)
  end,
  expect = "0.weight is 2.4, not 1.8",

  right = function()
    check(function(model, saved)
      model:load_state_dict(saved)
    end)
  end,
}
