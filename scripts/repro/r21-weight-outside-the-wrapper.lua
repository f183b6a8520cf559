local lk = require "lockstep"
local nn, optim, dist = lk.nn, lk.optim, lk.dist

local Scaled = nn.Module:extend("Scaled")

function Scaled:init(encoder, temperature)
  self.encoder, self.temperature = encoder, temperature
end

function Scaled:forward(x)
  return self.encoder(x) * self.temperature
end

local function train(wraps_both)
  local encoder = nn.Linear(1, 1):to(dist.device())
  local temperature = nn.Parameter(lk.ones({}, { device = dist.device() }))
  local model = wraps_both and nn.DDP(Scaled(encoder, temperature)) or Scaled(nn.DDP(encoder), temperature)
  local optimizer = optim.SGD(model:parameters(), { lr = 0.01 })
  for _ = 1, 3 do
    optimizer:zero_grad()
    model(lk.tensor({ 1 + 2 * dist.rank() }, { device = dist.device() })):square():backward()
    optimizer:step()
  end
  local temperatures = dist.all_gather(temperature:detach())
  assert(lk.equal(temperatures[1], temperatures[2]), "each rank has learned its own temperature")
end

return lk.repro {
  title = "A learned temperature is in the optimizer, but not in the wrapper",
  symptom = [[Nothing averages its gradient, so each rank learns its own value, and a checkpoint keeps rank 0's.
    Lockstep compares it with the wrapper's parameters, and names it in the next backward.]],
  fix = "Wrap a module that holds both.",
  ranks = 2,

  faulty = function()
    train(false)
  end,
  expect = "is outside any DDP wrapper",

  right = function()
    train(true)
  end,
}
