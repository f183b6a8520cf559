local lk = require "lockstep"
local nn, optim, dist = lk.nn, lk.optim, lk.dist

local function train(evaluate)
  local ddp = nn.DDP(nn.Sequential(nn.Linear(2, 2), nn.SyncBatchNorm(2)):to(dist.device()))
  local optimizer = optim.SGD(ddp:parameters(), { lr = 0.1 })
  for _ = 1, 2 do
    optimizer:zero_grad()
    ddp:train()(lk.randn({ 4, 2 }, { device = dist.device() })):square():mean():backward()
    optimizer:step()
    if dist.rank() == 0 then
      lk.no_grad(evaluate, ddp, lk.randn({ 4, 2 }, { device = dist.device() }))
    end
    dist.barrier()
  end
  local weights = dist.all_gather(ddp.module[1].weight:detach():unsqueeze(1))
  assert(lk.equal(weights[1], weights[2]), "the ranks' weights differ")
end

return lk.repro {
  title = "Rank 0 evaluates alone, with a model that communicates",
  source = "https://github.com/pytorch/pytorch/issues/54059",
  symptom = [[Rank 0 evaluates while the others wait at a barrier. Its forward starts a collective that nobody joins,
    here because a SyncBatchNorm is still in training mode. Unchecked, that is a hang.]],
  fix = "Call eval() first. The wrapper's own forward never communicates, even when the model has buffers.",
  ranks = 2,

  faulty = function()
    train(function(ddp, x) return ddp(x) end)
  end,
  expect = "collective mismatch",

  right = function()
    train(function(ddp, x)
      local before = dist.stats().collectives
      ddp:eval()(x)
      assert(dist.stats().collectives == before, "evaluation communicated")
    end)
  end,
}
