local lk = require "lockstep"
local nn, dist = lk.nn, lk.dist

local function largest_label()
  return lk.tensor(dist.rank() == 0 and { 0, 1, 2 } or { 1, 4, 0 }, { device = dist.device() }):max()
end

local function check(classes)
  local ddp = nn.DDP(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, classes)):to(dist.device()))
  assert(#ddp(lk.ones({ 4 }, { device = dist.device() })) == 5, "there is not one output for each class")
end

return lk.repro {
  title = "Ranks build different models",
  source = "https://github.com/pytorch/pytorch/issues/32426",
  symptom = [[Each rank sizes the last layer by the labels in its own shard. Unchecked, that hangs with no message.
    Lockstep compares the models when they are wrapped, and names the parameter.]],
  fix = "Take sizes from what every rank knows.",
  ranks = 2,

  faulty = function()
    check(largest_label():item() + 1)
  end,
  expect = "2.weight",

  right = function()
    check(dist.all_reduce(largest_label(), { op = "max" }):item() + 1)
  end,
}
