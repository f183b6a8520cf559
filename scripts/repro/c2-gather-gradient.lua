local lk = require "lockstep"
local nn, dist = lk.nn, lk.dist

-- z = w * x with w = 1 and x = (1, 3). The ranks' mean loss is (4w)^2 / 2, whose gradient is 16.
local function check(gather)
  local layer = nn.Linear(1, 1, { bias = false }):to(dist.device())
  layer.weight:detach():fill_(1)
  local z = nn.DDP(layer)(lk.tensor({ 1 + 2 * dist.rank() }, { device = dist.device() }))
  z:mul(gather(z):sum()):backward()
  local gradient = layer.weight.grad:item()
  assert(gradient == 16, ("the gradient is %g, but one process gets 16"):format(gradient))
end

return lk.repro {
  title = "A contrastive loss drops the gradients that cross ranks",
  source = "https://github.com/lightly-ai/lightly/issues/1528",
  symptom = [[Each rank compares its rows with everyone's. The gather's backward keeps this rank's slice of its own
    gradient, and so loses what the other ranks' losses ask of those rows. Nothing fails; the model just differs.]],
  fix = "The backward must sum over the ranks, as dist.all_gather's does.",
  ranks = 2,

  faulty = function()
    check(lk.autograd.Function {
      name = "Gather",
      forward = function(_, z) return dist.all_gather(z) end,
      backward = function(_, grad) return grad:chunk(dist.world_size(), 1)[dist.rank() + 1] end,
    })
  end,
  expect = "the gradient is 13, but one process gets 16",

  right = function()
    check(dist.all_gather)
  end,
}
