local lk = require "lockstep"
local nn, optim, dist = lk.nn, lk.optim, lk.dist

-- Rank 0 has one batch and rank 1 has two. Every gradient is 1, so the second step's average is 0.5.
local function check(run)
  local layer = nn.Linear(1, 1, { bias = false }):to(dist.device())
  layer.weight:detach():fill_(1)
  local ddp = nn.DDP(layer)
  local optimizer = optim.SGD(ddp:parameters(), { lr = 0.1 })
  run(ddp, optimizer, function()
    for _ = 0, dist.rank() do
      optimizer:zero_grad()
      ddp(lk.ones({ 1 }, { device = dist.device() })):backward()
      optimizer:step()
    end
  end)
  dist.barrier()
  assert(math.abs(layer.weight:item() - 0.85) < 1e-6, "a rank has missed the last step")
end

return lk.repro {
  title = "One rank runs out of data first",
  source = "https://github.com/pytorch/pytorch/issues/33148",
  symptom = [[Rank 0 ends its epoch while rank 1 still has a backward to average. Unchecked, that is a hang; Lockstep
    reports what each rank is calling.]],
  fix = "Inside ddp:join, a rank that has finished contributes zeros, and gets the final weights.",
  ranks = 2,

  faulty = function()
    check(function(_, _, epoch) epoch() end)
  end,
  expect = "collective mismatch",

  right = function()
    check(function(ddp, optimizer, epoch) ddp:join(epoch, { optimizer = optimizer }) end)
  end,
}
