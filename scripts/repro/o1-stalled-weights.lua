local lk = require "lockstep"
local nn, optim, dist = lk.nn, lk.optim, lk.dist

local function check(make_step)
  local weight = nn.Parameter(lk.ones({ 1 }, { dtype = "bfloat16", device = dist.device() }))
  local step = make_step(weight)
  weight.grad = lk.ones_like(weight)
  for _ = 1, 100 do
    step()
  end
  assert(math.abs(weight:item() - 0.9) < 0.005, ("after 100 steps of 0.001 the weight is %.2f"):format(weight:item()))
end

local Plain = optim.Optimizer:extend("Plain", { lr = 0.001 })

function Plain.update(_, parameter, gradient, _, group)
  parameter:sub_(gradient, { alpha = group.lr })
end

return lk.repro {
  title = "A hand-written update never moves a bfloat16 weight",
  symptom = [[The bfloat16 number below 1 is 0.996, so 1 - 0.001 rounds back to 1. Each step is lost, and the loss
    stalls as soon as the rate is small.]],
  fix = "The same line as the update of an optim.Optimizer works on float32 master weights, where small steps add up.",

  faulty = function()
    check(function(weight)
      return function() weight:detach():sub_(weight.grad, { alpha = 0.001 }) end
    end)
  end,
  expect = "the weight is 1.00",

  right = function()
    check(function(weight)
      local opt = Plain({ weight })
      return function() opt:step() end
    end)
  end,
}
