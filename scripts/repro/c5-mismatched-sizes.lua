local lk = require "lockstep"
local dist = lk.dist

local LABELS = { { 0, 3, 3 }, { 1, 3, 5 } }

local function check(count_classes)
  local labels = lk.tensor(LABELS[dist.rank() + 1], { dtype = "int64", device = dist.device() })
  local classes = lk.arange(0, count_classes(labels), { device = labels.device })
  local histogram = dist.all_reduce(labels:unsqueeze(2):eq(classes):sum(1))
  assert(table.concat(histogram:tolist(), " ") == "1 1 0 3 0 1", "the counts are wrong")
end

return lk.repro {
  title = "Ranks all-reduce tensors of different sizes",
  source = "https://github.com/NVIDIA/nccl/issues/1417",
  symptom = [[Each rank sizes a histogram by the largest label that it happens to hold. NCCL alone would hang or give
    wrong sums; Lockstep compares the calls, and reports each rank's.]],
  fix = "Agree on the size first.",
  ranks = 2,

  faulty = function()
    check(function(labels)
      return labels:max():item() + 1
    end)
  end,
  expect = "collective mismatch",

  right = function()
    check(function(labels)
      return dist.all_reduce(labels:max(), { op = "max" }):item() + 1
    end)
  end,
}
