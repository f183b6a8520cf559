local lk = require "lockstep"
local nn, F, dist = lk.nn, lk.nn.functional, lk.dist

-- Each rank has one sequence of four tokens. Rank 0's is padded after the first.
local LABELS = { { 0, -100, -100, -100 }, { 1, 1, 1, 1 } }

-- Both classes start at probability 1/2, so a token adds -1/2 to the gradient of class 0's logit if that is its label,
-- and otherwise 1/2. The mean over the five real tokens is (-1 + 4) / 2 / 5.
local function check(options)
  local layer = nn.Linear(1, 2, { bias = false }):to(dist.device())
  nn.init.zeros_(layer.weight)
  local logits = nn.DDP(layer, options)(lk.ones({ 4, 1 }, { device = dist.device() }))
  F.cross_entropy(logits, lk.tensor(LABELS[dist.rank() + 1], { dtype = "int64", device = dist.device() })):backward()
  local gradient = layer.weight.grad[1]:item()
  assert(math.abs(gradient - 0.3) < 1e-6, ("the gradient is %g, but one process gets 0.3"):format(gradient))
end

return lk.repro {
  title = "Padding with ignore_index misweighs batches of one shape",
  source = "https://github.com/huggingface/transformers/pull/34373",
  symptom = [[The ranks' batches have the same shape, but cross_entropy divides by the labels that are not padding. A
    short sequence then counts for as much as a long one on another rank.]],
  fix = [[By default DDP weighs each rank's mean by its count. average = "ranks" brings the fault back.]],
  ranks = 2,

  faulty = function()
    check({ average = "ranks" })
  end,
  expect = "the gradient is 0, but one process gets 0.3",

  right = function()
    check()
  end,
}
