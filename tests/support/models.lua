-- Small models for the specs of DDP.
local lk = require("lockstep")
local nn = lk.nn

local models = {}

local Scalars = nn.Module:extend("Scalars")

function Scalars:init(names, forward, device)
  for _, name in ipairs(names) do
    self[name] = nn.Parameter(lk.ones({}, { device = device }))
  end
  self.forward = forward
end

--- A model of scalar weights that start at 1, with the given forward.
function models.scalars(names, forward, device)
  return Scalars(names, forward, device)
end

--- Called with { a = x, ... }, it gives the sum of a * x and so on, and uses no other weight.
function models.linear(names, device)
  return Scalars(names, function(self, inputs)
    local y = 0
    for _, name in ipairs(names) do
      y = inputs[name] and y + self[name] * inputs[name] or y
    end
    return y
  end, device)
end

--- The gradients of scalar weights, by name.
function models.grads(model)
  local grads = {}
  for name, parameter in model:named_parameters() do
    grads[name] = parameter.grad and parameter.grad:item()
  end
  return grads
end

--- y = w * x, with w = 1.
function models.scale(device)
  return Scalars({ "w" }, function(self, x)
    return self.w * x
  end, device)
end

--- The same weights for the same seed, in any process.
function models.perceptron(seed, device)
  lk.manual_seed(seed)
  return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 12), nn.GELU(), nn.Linear(12, 4)):to(device)
end

return models
