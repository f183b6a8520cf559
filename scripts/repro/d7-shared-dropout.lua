local lk = require "lockstep"
local nn, dist = lk.nn, lk.dist

local function check(options)
  lk.manual_seed(0)
  local ddp = nn.DDP(nn.Sequential(nn.Linear(1, 64), nn.Dropout(0.5)):to(dist.device()), options)
  local masks = dist.all_gather(ddp(lk.ones({ 1, 1 }, { device = dist.device() })):eq(0):long())
  assert(not lk.equal(masks[1], masks[2]), "two rows of the batch have the same dropout mask")
end

return lk.repro {
  title = "Every rank drops the same units",
  symptom = [[One seed at the top of the script gives all ranks one random stream, so row i of every rank's share gets
    the same mask. In one process each row has its own.]],
  fix = "Inside a wrapper's forward each rank draws from its own substream. same_draws = true brings the fault back.",
  ranks = 2,

  faulty = function() check({ same_draws = true }) end,
  expect = "the same dropout mask",

  right = function() check() end,
}
