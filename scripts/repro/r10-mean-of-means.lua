local lk = require "lockstep"
local nn, dist = lk.nn, lk.dist

local ROWS = { { { 4 } }, { { 8 }, { 8 }, { 8 } } }

-- Each row's loss is w * x, so the gradient of the mean over all four is (4 + 8 + 8 + 8) / 4.
local function check(options)
  local layer = nn.Linear(1, 1, { bias = false }):to(dist.device())
  local losses = nn.DDP(layer, options)(lk.tensor(ROWS[dist.rank() + 1], { device = dist.device() }))
  losses:mean():backward()
  local gradient = layer.weight.grad:item()
  assert(gradient == 7, ("the gradient is %g, but one process gets 7"):format(gradient))
end

return lk.repro {
  title = "A mean of means over ranks with different numbers of tokens",
  source = "https://github.com/huggingface/transformers/issues/34242",
  symptom = [[Each rank averages its own losses, and DDP averages the ranks. A token on a rank with few of them counts
    for more, so training depends on how the batch was split.]],
  fix = [[By default DDP weighs each rank's mean by its count. average = "ranks" brings the fault back.]],
  ranks = 2,

  faulty = function()
    check({ average = "ranks" })
  end,
  expect = "the gradient is 6, but one process gets 7",

  right = function()
    check()
  end,
}
