local lk = require "lockstep"
local nn = lk.nn

local Penalised = nn.Module:extend("Penalised")

function Penalised:init(weights_of)
  self.w, self.weights_of = nn.Parameter(lk.tensor({ 3 })), weights_of
end

function Penalised:forward(x)
  local y = self.w * x
  for _, weight in ipairs(self.weights_of(self)) do
    y = y + weight:square():sum()
  end
  return y
end

-- Each row gives w * x + w^2, with w = 3 and x = 1, 3.
local function check(weights_of)
  local device = lk.dist.device()
  local model = Penalised(weights_of):to(device)
  local y = nn.DataParallel(model, { devices = { device, "cpu:1" } })(lk.tensor({ 1, 3 }, { device = device }))
  y:sum():backward()
  assert(y[1]:item() == 12 and y[2]:item() == 18, "the penalty is missing from the output")
  assert(model.w.grad:item() == 16, "the penalty is missing from the gradient")
end

return lk.repro {
  title = "A weight penalty vanishes under DataParallel",
  source = "https://github.com/pytorch/pytorch/issues/49828",
  symptom = [[The forward adds a penalty over the module's leaf weights. A replica's weights are not leaves, so it finds
    none, and the penalty is zero. In the source, PyTorch's own parameters() was empty on a replica.]],
  fix = "Use self:parameters(), which lists a replica's weights too.",
  ranks = 1,

  faulty = function()
    check(function(module)
      return { module.w.is_leaf and module.w or nil }
    end)
  end,
  expect = "the penalty is missing from the output",

  right = function()
    check(function(module)
      return module:parameters()
    end)
  end,
}
