local lk = require "lockstep"
local dist = lk.dist

local function gather_with(backward)
  return lk.autograd.Function {
    name = "Gather",
    forward = function(ctx, tensor, group)
      ctx.group = group
      return dist.all_gather(tensor, { group = group })
    end,
    backward = backward,
  }
end

-- Each rank's loss is its rank times the gathered sum, so every element's gradient is 0 + 1 + 2.
local function check(gather)
  local z = lk.ones({ 2 }, { device = dist.device(), requires_grad = true })
  gather(z, dist.group.WORLD):sum():mul(dist.rank()):backward()
  assert(z.grad:eq(3):all(), "a rank's share of the gradient is missing")
end

return lk.repro {
  title = "A gather's backward forgets the group argument",
  source = "https://github.com/Lightning-AI/pytorch-lightning/pull/6625",
  symptom = [[A gather written as a custom function of (tensor, group) works in forward, and raises in the first
    backward, which returns only the tensor's gradient.]],
  fix = "Return one value for each argument, with nil for the group. Or use dist.all_gather, which is differentiable.",
  ranks = 3,

  faulty = function()
    check(gather_with(function(ctx, grad)
      return dist.reduce_scatter(grad, { group = ctx.group })
    end))
  end,
  expect = "incorrect number of gradients (expected 2, got 1)",

  right = function()
    check(gather_with(function(ctx, grad)
      return dist.reduce_scatter(grad, { group = ctx.group }), nil
    end))
    check(function(z, group)
      return dist.all_gather(z, { group = group })
    end)
  end,
}
