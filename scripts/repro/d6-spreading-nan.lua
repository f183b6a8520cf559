local lk = require "lockstep"
local nn, optim, dist = lk.nn, lk.optim, lk.dist

local function step(ddp)
  local x = lk.tensor({ dist.rank() == 1 and 0 / 0 or 1 }, { device = dist.device() })
  ddp(x):backward()
  optim.SGD(ddp:parameters(), { lr = 0.1 }):step()
  lk.synchronize()
end

local function check(options)
  local ddp = nn.DDP(nn.Linear(1, 1, { bias = false }):to(dist.device()), options)
  local _, report = pcall(step, ddp)
  assert(ddp.module.weight:isfinite():all(), "every rank's weight is NaN, with no sign of where it came from")
  assert(report and report:find("rank 1") and report:find("weight"), "the report lacks the rank or the parameter")
end

return lk.repro {
  title = "One rank's NaN spreads to every rank",
  source = "https://github.com/Lightning-AI/pytorch-lightning/issues/4956",
  symptom = [[One bad sample gives rank 1 a NaN gradient. Averaging hands it to every rank, and the step writes it into
    the weights, long before the logged loss shows it.]],
  fix = "Leave check_finite out. Every rank then refuses the step, and the error names the rank and the parameter.",
  ranks = 2,

  faulty = function()
    check({ check_finite = false })
  end,
  expect = "every rank's weight is NaN",

  right = function()
    check({})
  end,
}
