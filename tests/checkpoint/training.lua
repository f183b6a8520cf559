-- A small run with everything that a checkpoint must carry: dropout, batch statistics that differ between the ranks,
-- momentum, a schedule, shuffling and math.random. An epoch has 4 steps.
local lk = require("lockstep")
local nn, dist = lk.nn, lk.dist

local training = {}

--- Without `noisy`, nothing depends on the number of ranks.
function training.new(seed, noisy)
  local device = dist.device()
  lk.manual_seed(1)
  local data = { lk.randn({ 48, 5 }):to(device), lk.randn({ 48, 2 }):to(device) }
  lk.manual_seed(seed + dist.rank())
  local middle = noisy and nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.3)) or nn.Tanh()
  local model = nn.Sequential(nn.Linear(5, 8), middle, nn.Linear(8, 2)):to(device)
  local ddp = nn.DDP(model, { broadcast_buffers = false, bucket_cap_mb = 1e-4 })
  local optimizer = lk.optim.SGD(ddp:parameters(), { lr = 0.1, momentum = 0.9 })
  return {
    model = ddp,
    optimizer = optimizer,
    schedule = lk.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12),
    loader = lk.data.Loader(data, { global_batch_size = 12, shuffle = true, seed = seed }),
    noisy = noisy or false,
  }
end

function training.step(run, x, y)
  nn.functional.mse_loss(run.model(run.noisy and x * (1 + math.random()) or x), y):backward()
  run.optimizer:step()
  run.optimizer:zero_grad()
  run.schedule:step()
end

--- It has no `for` loop, since leaving one would end the epoch.
function training.advance(run, steps)
  local next_batch = run.loader:epoch()
  while steps > 0 do
    local x, y = next_batch()
    if x then
      training.step(run, x, y)
      steps = steps - 1
    else
      next_batch = run.loader:epoch()
    end
  end
  return run
end

--- All of a run's state on this rank, as a string.
function training.bits(run)
  local state = { run.model:layout(), require("lockstep.random").state() }
  for _, key in ipairs({ "model", "optimizer", "schedule", "loader" }) do
    state[key] = run[key]:state_dict()
  end
  return (assert(require("lockstep.dist.serialise").encode(state)))
end

return training
