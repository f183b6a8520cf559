local lk = require "lockstep"
local nn, optim, dist = lk.nn, lk.optim, lk.dist

local function train(backward)
  local ddp = nn.DDP(nn.Linear(1, 1):to(dist.device()))
  local optimizer = optim.SGD(ddp:parameters(), { lr = 0.1 })
  for step = 1, 3 do
    local is_outlier = step == 2 and dist.rank() == 1
    optimizer:zero_grad()
    backward(ddp(lk.tensor({ step + dist.rank() }, { device = dist.device() })), is_outlier)
    optimizer:step()
  end
  local weights = dist.all_gather(ddp.module.weight:detach())
  assert(lk.equal(weights[1], weights[2]), "the ranks' weights differ")
end

return lk.repro {
  title = "One rank skips the backward of a bad batch",
  source = "https://github.com/Lightning-AI/pytorch-lightning/issues/5243",
  symptom = [[Rank 1 drops an outlier and moves on, so its third backward meets rank 0's second. The sizes agree, and
    the two steps would be averaged in silence, but Lockstep's buckets carry the optimizer's step count.]],
  fix = "Every rank runs every backward. Give the bad batch a weight of zero.",
  ranks = 2,

  faulty = function()
    train(function(loss, is_outlier)
      if not is_outlier then
        loss:backward()
      end
    end)
  end,
  expect = "collective mismatch",

  right = function()
    train(function(loss, is_outlier)
      loss:mul(is_outlier and 0 or 1):backward()
    end)
  end,
}
