-- lockstep run soak.lua STEPS: trains, and checks that the ranks and their launcher hold no more at the end than they
-- did within the first tenth.
local lk = require("lockstep")
local usage = require("survive.usage")

local dist, nn = lk.dist, lk.nn
local steps, measures_memory = tonumber(arg[1]), arg[2] ~= "sanitized"

-- Over 90,000 steps, this is less than the smallest block of malloc's every third step.
local RESIDENT_SLACK, LUA_SLACK = 1 << 20, 16 << 10

lk.manual_seed(0)
local ddp = nn.DDP(nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 4)),
  { bucket_cap_mb = 2e-4 })
local optimizer = lk.optim.AdamW(ddp:parameters())
local schedule = lk.optim.lr_scheduler.CosineAnnealingLR(optimizer, { T_max = steps })
local loader = lk.data.Loader({ lk.randn({ 320, 8 }), lk.randint(0, 4, { 320 }) }, { batch_size = 8, shuffle = true })

local function train_step(step, x, y)
  if step % 10 == 0 then
    ddp:no_sync(function() ddp(x):mean():backward() end)
  end
  local output = ddp(x)
  output:register_hook(function(grad) return grad end)
  local loss = nn.functional.cross_entropy(output, y)
  loss:backward()
  nn.utils.clip_grad_norm_(ddp:parameters(), 1)
  optimizer:step()
  schedule:step()
  optimizer:zero_grad()
  dist.all_reduce(loss:detach(), { async = true }):wait()
  if step % 100 == 0 then
    dist.all_gather_object({ step = step })
    assert(not pcall(lk.matmul, output, x:narrow(1, 1, 3)))
  end
  if step % (steps // 20) == 0 then
    dist.save_checkpoint("checkpoint", { model = ddp, optimizer = optimizer, loader = loader })
  end
end

local function of_processes()
  dist.barrier()
  local own, launcher = usage.of_process("self"), usage.of_process(require("lockstep.shell.agent.entry").job)
  return {
    ["file descriptors"] = { own.descriptors, 0 },
    ["threads"] = { own.threads, 0 },
    ["launcher's file descriptors"] = { launcher.descriptors, 0 },
    ["resident bytes"] = measures_memory and { own.resident_bytes, RESIDENT_SLACK } or nil,
    ["launcher's resident bytes"] = measures_memory and { launcher.resident_bytes, RESIDENT_SLACK } or nil,
  }
end

local function of_heaps()
  local tensor_bytes = usage.tensor_bytes()
  return {
    ["bytes of tensors"] = { tensor_bytes, 0 },
    ["bytes of Lua"] = { math.floor(collectgarbage("count") * 1024), LUA_SLACK },
  }
end

-- A forced collection upsets Lua's pacing and so raises the next peak. None may fall between the readings of processes.
local probes = { { read = of_processes, from = steps // 10 }, { read = of_heaps, from = steps // 20 } }

local step = 0
while step < steps do
  for x, y in loader:epoch() do
    step = step + 1
    train_step(step, x, y)
    for _, probe in ipairs(probes) do
      probe.early = step == probe.from and probe.read() or probe.early
      probe.late = step == steps and probe.read() or probe.late
    end
  end
end

for _, probe in ipairs(probes) do
  for what, before in lk.pairs(probe.early) do
    local after = probe.late[what][1]
    local report = ("%s: %d after %d steps, and %d after %d"):format(what, before[1], probe.from, after, steps)
    assert(after <= before[1] + before[2], report)
    print(report)
  end
end
