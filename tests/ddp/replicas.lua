-- What the specs on comparing replicas share: a small model, and ways to train it that are right or wrong.
local lk = require("lockstep")
local nn, F, optim, dist = lk.nn, lk.nn.functional, lk.optim, lk.dist

local replicas = {}

--- Its first weight is too large to be hashed whole at every step.
function replicas.model()
  lk.manual_seed(1)
  return nn.Sequential(nn.Linear(40, 30), nn.Tanh(), nn.Linear(30, 1)):to(dist.device())
end

--- The rows of one rank, by default this one.
function replicas.batch(step, rank)
  local angles = lk.arange(0, 80):reshape({ 2, 40 }):float() * 0.37 + step + 10 * (rank or dist.rank())
  return angles:sin():to(dist.device()), angles:narrow(2, 1, 1):cos():to(dist.device())
end

function replicas.loss(model, step, rank)
  local x, y = replicas.batch(step, rank)
  return F.mse_loss(model(x), y)
end

--- Trains, calling `hooks.before`, `hooks.between` and `hooks.after` around backward and the step, and waiting for the
--- device after each step. `progress.step` says how far it got.
function replicas.train(ddp, optimizer, steps, hooks, progress)
  for step = 1, steps do
    local function call(name)
      return hooks and hooks[name] and lk.no_grad(hooks[name], step)
    end
    (progress or {}).step = step
    optimizer:zero_grad()
    call("before")
    replicas.loss(ddp, step):backward()
    call("between")
    optimizer:step()
    call("after")
    lk.synchronize()
  end
end

--- A wrapper and its optimizer.
function replicas.trainer(options)
  local ddp = nn.DDP(replicas.model(), options)
  return ddp, optim.SGD(ddp:parameters(), { lr = 0.125, momentum = 0.5 })
end

--- What one process makes of every rank's rows, with the optimizer of `trainer`.
function replicas.reference(steps)
  local model = replicas.model()
  local optimizer = optim.SGD(model:parameters(), { lr = 0.125, momentum = 0.5 })
  for step = 1, steps do
    optimizer:zero_grad()
    for rank = 0, dist.world_size() - 1 do
      (replicas.loss(model, step, rank) / dist.world_size()):backward()
    end
    optimizer:step()
  end
  return model
end

return replicas
