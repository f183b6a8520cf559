-- What Lockstep asks of NCCL, and on which streams.
local crowd = require("hosts.crowd")
local expect = require("support.expect")
local gpu = require("backends.gpu")
local job = require("support.job")
local models = require("support.models")
local process = require("support.process")
local lk = require("lockstep")
local nn, dist = lk.nn, lk.dist

describe("NCCL's calls #device", function()
  local on_cuda, on_simulator = gpu.spec_makers(it, pending)

  on_simulator("are refused before version 2.27, which doctor reports too #simulator", function()
    local function ring(rank, world, device)
      local sending = dist.send(lk.ones({ 5 }, { device = device }), (rank + 1) % world, { async = true })
      dist.recv(lk.empty({ 5 }, { device = device }), (rank - 1) % world)
      sending:wait()
    end
    job.on_ranks(2, ring, { env = { LOCKSTEP_SIM_NCCL = 22703 }, timeout = 20 })
    local old = { env = { LOCKSTEP_SIM_NCCL = 22602, LOCKSTEP_SIM_DEVICES = 2 }, timeout = 60 }
    expect.contains(job.attempt(2, ring, old).stderr, "need NCCL 2.27 or later", "is 2.26.2")
    local report = process.run({ process.lockstep, "doctor" }, old)
    assert.equal(1, report.status)
    assert.matches("FAILED +nccl [^\n]*need NCCL 2.27 or later", report.stdout)
  end)

  on_simulator("average by a plain sum, which NVLink SHARP can take #simulator", function()
    local result = job.on_ranks(3, function(rank, _, device)
      for _, dtype in ipairs({ "float32", "float64", "bfloat16" }) do
        local function own(rows)
          return lk.full({ rows }, 3 * rank + 4, { dtype = dtype, device = device })
        end
        assert.same({ 7, 7 }, dist.all_reduce(own(2), { op = "avg" }):tolist())
        assert.same({ 7 }, dist.reduce_scatter(own(3), { op = "avg" }):tolist())
        assert.same({ 4 + 3 * math.max(rank, 1) }, dist.reduce(own(1), { op = "avg" }):tolist())
      end
      local ddp = nn.DDP(models.scale(device))
      ddp(3 * rank + 4):backward()
      expect.close(7, ddp.module.w.grad)
    end, gpu.TRACED)
    assert.is_nil(gpu.traced_calls(result, 0).start.PreMulSum)
  end)

  on_cuda("average buckets of any length and dtype, with or without the scan for NaN", function()
    job.on_ranks(3, function(rank, _, device)
      for _, dtype in ipairs({ "float32", "float64", "bfloat16" }) do
        for _, options in ipairs({ {}, { check_finite = false } }) do
          local model = nn.Module:extend("Weights")()
          model.w = nn.Parameter(lk.ones({ 2051 }, { dtype = dtype, device = device }))
          model.forward = function(self, x) return (self.w * x):sum() end
          local ramp = (lk.arange(0, 2051) % 16):to(dtype):to(device)
          nn.DDP(model, options)(ramp * (rank + 1)):backward()
          expect.close(ramp * 2, model.w.grad)
        end
      end
    end, { timeout = 60 })
  end)

  on_cuda("of one group do not wait behind those of another", function()
    job.on_ranks(3, function(rank, _, device)
      local slow, quick = dist.new_group({ 0, 1 }), dist.new_group({ 0, 2 })
      local function total(group, async)
        return dist.all_reduce(lk.ones({}, { device = device }) * (rank + 1), { group = group, async = async })
      end
      for _, group in ipairs({ slow, quick }) do
        local _ = group:rank() >= 0 and total(group):item()
      end
      local work = rank == 0 and total(slow, true)
      if rank ~= 1 then
        expect.equal(4, total(quick))
      end
      dist.barrier()
      if rank ~= 2 then
        expect.equal(3, work and work:wait() or total(slow))
      end
    end, { timeout = 20 })
  end)

  on_cuda("are all over after lk.synchronize, whatever their group", function()
    job.on_ranks(2, function(rank, _, device)
      local group, values = dist.new_group({ 0, 1 }), lk.ones({}, { device = device })
      dist.all_reduce(values, { group = group }):item()
      dist.barrier()
      local start = lk.time()
      lk.sleep(rank * 0.4)
      local work = dist.all_reduce(values, { group = group, async = true })
      lk.synchronize()
      assert.is_true(lk.time() - start > 0.2)
      work:wait()
    end, { timeout = 20 })
  end)

  on_cuda("are captured from two groups, and replayed behind an async call of one", function()
    for _, schedule in ipairs({ "lazy", "eager" }) do
      job.on_ranks(2, function(rank, _, device)
        local first, second = dist.new_group({ 0, 1 }), dist.new_group({ 0, 1 })
        local step = lk.capture(function(x)
          local sum = dist.all_reduce(x:clone(), { group = first, async = true })
          local most = dist.all_reduce(x:clone(), { group = second, op = "max", async = true })
          return sum:wait() * most:wait()
        end)
        for i = 1, 6 do
          local earlier = dist.all_reduce(lk.ones({ 3 }, { device = device }), { group = second, async = true })
          expect.equal((2 * i + 1) * (i + 1), step(lk.full({}, i + rank + 0.0, { device = device })))
          expect.equal(6, earlier:wait():sum())
        end
      end, { env = { LOCKSTEP_SIM_SCHEDULE = schedule }, timeout = 20 })
    end
  end)

  on_simulator("say what to do when srun has hidden the other GPUs #simulator", function()
    local folder <close> = process.folder()
    local script, members = folder.write("script.lua", crowd.PRELUDE .. [[
      dist.all_reduce(lk.ones({ 4 }, { device = dist.device() })):tolist()
    ]]), {}
    for rank = 0, 1 do
      members[rank + 1] = {
        process.lockstep,
        script,
        env = {
          SLURM_PROCID = rank,
          SLURM_LOCALID = rank,
          SLURM_STEP_NUM_TASKS = 2,
          SLURM_STEP_NUM_NODES = 1,
          SLURM_JOB_ID = folder.path,
          SLURM_GPUS_PER_TASK = 1,
          LOCKSTEP_SIM_DEVICES = 1,
        },
      }
    end
    for _, result in ipairs(crowd.run(members)) do
      assert.equal(1, result.status)
      expect.contains(result.stderr, "invalid device ordinal", "--gpus-per-task", "--gpus-per-node=2")
    end
  end)
end)
