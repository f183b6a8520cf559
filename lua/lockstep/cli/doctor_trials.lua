--- `lockstep doctor` runs this script as a job. Its argument names a trial, which returns what it has shown to work.
local lk = require("lockstep")
local dist = lk.dist

local on_device = { device = dist.device() }

local trials = {}

function trials.all_reduce()
  local ranks = dist.world_size()
  local share = lk.full({ 1, 4 }, dist.rank() + 1, on_device):matmul(lk.ones({ 4, 4 }, on_device))
  local expected = 4 * ranks * (ranks + 1) / 2
  assert(dist.all_reduce(share):eq(expected):all(), "the all_reduce gave a wrong sum")
  return ("an all_reduce on %d %s ranks gave the right sum"):format(ranks, on_device.device:match("%a+"))
end

function trials.convolution()
  local result = lk.nn.functional.conv2d(lk.ones({ 1, 2, 4, 4 }, on_device), lk.ones({ 1, 2, 3, 3 }, on_device))
  assert(result:eq(18):all(), "the convolution gave a wrong result")
  return "a convolution gave the right result"
end

return trials[...]()
