local expect = require("support.expect")
local gpu = require("backends.gpu")
local job = require("support.job")
local models = require("support.models")
local process = require("support.process")
local lk = require("lockstep")
local nn, F, dist = lk.nn, lk.nn.functional, lk.dist

local function count_lines(text, pattern)
  return select(2, text:gsub(pattern, ""))
end

--- Rank 1 dies once the others have queued a collective that needs it.
local function lose_rank_one(rank, _, device)
  local values = dist.all_reduce(lk.ones({ 1024 }, { device = device }))
  lk.synchronize()
  if rank ~= 1 then
    dist.all_reduce(values)
  end
  local stat <close> = assert(io.open("/proc/self/stat"))
  local pid = stat:read("n")
  if rank == 1 then
    os.execute("sleep 0.5; kill -KILL " .. pid)
  end
  local message = expect.raises(lk.synchronize)
  print("gave up: " .. message)
  error(message, 0)
end

describe("NCCL #device", function()
  local on_cuda, on_simulator = gpu.spec_makers(it, pending)

  for _, schedule in ipairs({ "lazy", "eager" }) do
    on_cuda(("reduces a bucket between its gradients and the step (%s, if simulated)"):format(schedule), function()
      job.on_ranks(2, function(rank, _, device)
        local ddp = nn.DDP(models.scale(device))
        local optimizer = lk.optim.SGD(ddp:parameters(), { lr = 1 })
        for step = 1, 8 do
          optimizer:zero_grad()
          ddp(lk.full({}, step + 2 * rank, { dtype = "float32", device = device })):backward()
          optimizer:step()
        end
        expect.equal(1 - 44, ddp.module.w)
      end, { env = { LOCKSTEP_SIM_SCHEDULE = schedule }, timeout = 60 })
    end)
  end

  on_simulator("lets a warm DDP step run with no host wait and no allocation #simulator", function()
    local result = job.on_ranks(2, function(_, _, device)
      local ddp = nn.DDP(models.perceptron(1, device), { bucket_cap_mb = 0.0005 })
      local optimizer = lk.optim.AdamW(ddp:parameters())
      local x, y = lk.randn({ 8, 6 }), lk.randint(0, 4, { 8 })
      local function step()
        local loss = F.cross_entropy(ddp(x:to(device)), y:to(device))
        loss:backward()
        optimizer:step()
        optimizer:zero_grad()
        return loss
      end
      for _, part in ipairs({ "cold", "warm" }) do
        gpu.begin_part(part)
        for _ = 1, 3 do
          step()
        end
        gpu.begin_part("read")
        lk.synchronize()
      end
      assert.is_true(#ddp:buckets() > 1)
    end, gpu.TRACED)
    for rank = 0, 1 do
      local parts = gpu.traced_calls(result, rank)
      assert.same({ cublasLtMatmul = 24 }, parts.warm)
      assert.is_true(parts.start.cudaMalloc > 0 and parts.read["host wait"] > 0)
      assert.equal(1, parts.read.ncclCommDestroy)
    end
  end)

  on_simulator("stops allocating with no help from the script #simulator", function()
    local result = job.on_ranks(2, function(_, _, device)
      local ddp = nn.DDP(nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 2)):to(device))
      local optimizer = lk.optim.AdamW(ddp:parameters())
      local x, y = lk.randn({ 256, 2 }), lk.randint(0, 2, { 256 })
      for step = 1, 53 do
        if step == 4 then
          gpu.begin_part("warm")
        end
        F.cross_entropy(ddp(x:to(device)), y:to(device)):backward()
        optimizer:step()
        optimizer:zero_grad()
        lk.synchronize()
      end
      gpu.begin_part("end")
    end, gpu.TRACED)
    for rank = 0, 1 do
      local warm = gpu.traced_calls(result, rank).warm
      assert.same({ 250 }, { warm.cublasLtMatmul, warm.cudaMalloc })
    end
  end)

  on_simulator("gives each rank a GPU, and shares one only on request #simulator", function()
    local folder <close> = process.folder()
    local script = folder.write("s.lua", [[
      local lk = require("lockstep")
      local total = lk.dist.all_reduce(lk.ones({}, { device = lk.dist.device() }))
      print(total.device, total:item(), os.getenv("NCCL_HOSTID"))
    ]])
    local function run(...)
      return process.run({ process.lockstep, "run", ... }, { env = { LOCKSTEP_SIM_DEVICES = 2 } })
    end
    expect.contains(run(script).stdout, "[0] cuda:0\t2.0\tnil", "[1] cuda:1\t2.0\tnil")
    expect.contains(run("-n", 3, "--share-gpu", script).stdout, "[2] cuda:0\t3.0\tlockstep-rank-2")
    local refused = run("-n", 3, "--device", "cuda", script)
    assert.equal(1, refused.status)
    expect.contains(refused.stderr, "3 ranks need 3 GPUs, but there are 2", "--share-gpu")
  end)

  on_cuda("gives up on a killed rank, whose peers raise an error and exit", function()
    local result = job.attempt(3, lose_rank_one, { timeout = 60 })
    assert.equal(1, result.status)
    expect.contains(result.stderr, "rank 1 died", "signal 9")
    assert.equal(2, count_lines(result.stdout, "%[[02]%] gave up: "), result.output)
  end)

  on_simulator("aborts the communicators of a killed rank's peers #simulator", function()
    local result = job.attempt(3, lose_rank_one, gpu.TRACED)
    for _, rank in ipairs({ 0, 2 }) do
      assert.equal(1, gpu.traced_calls(result, rank).start.ncclCommAbort)
    end
    expect.contains(result.stdout, "rank 1 failed while others wait for it")
  end)

  on_cuda("reports a mismatch on every rank, by the next host wait", function()
    job.on_ranks(2, function(rank, _, device)
      expect.equal(2, dist.all_reduce(lk.ones({}, { device = device })))
      expect.raises(function()
          dist.all_reduce(lk.ones({ 4 + 2 * rank }, { device = device })):tolist()
        end, "collective mismatch", "rank 0: all_reduce(", "float32 [4]", "rank 1: all_reduce(", "float32 [6]",
        "nccl_spec.lua:")
    end, { timeout = 60 })
  end)

  on_cuda("reports a mismatch on a rank that looks only after its peers have died of it", function()
    local result = job.attempt(3, function(rank, _, device)
      local values = lk.ones({ 4 }, { device = device })
      dist.all_reduce(values):tolist()
      lk.sleep(rank == 1 and 0.1 or 0)
      dist.all_reduce(values, { op = rank == 1 and "max" or "sum" })
      lk.sleep(rank == 2 and 0.3 or 0)
      values:tolist()
    end, { timeout = 60 })
    assert.matches("^lockstep: ranks 0%-2 failed: [^\n]*collective mismatch", result.stderr)
  end)

  on_cuda("ends a wait for a late rank at the timeout", function()
    local result = job.attempt(2, function(rank, _, device)
      local values = dist.all_reduce(lk.ones({ 4 }, { device = device }))
      lk.synchronize()
      dist.init({ timeout = 1 })
      lk.sleep(rank * 100)
      dist.all_reduce(values):tolist()
    end, { timeout = 60 })
    assert.equal(1, result.status)
    expect.contains(result.stderr, "timeout", "rank 1: has not arrived")
  end)

  on_cuda("watches the wait for an unreceived send when it gives memory back", function()
    local result = job.attempt(2, function(rank, _, device)
      local values, transfer = lk.ones({ 1 << 20 }, { device = device }), rank == 0 and dist.send or dist.recv
      transfer(values, 1 - rank)
      lk.empty({ 1 << 24 }, { device = device }):free()
      lk.synchronize()
      dist.init({ timeout = 1 })
      lk.sleep(rank * 100)
      local sending = dist.send(values, 1, { async = true })
      lk.empty_cache(device)
      sending:wait()
      lk.synchronize()
    end, { timeout = 60 })
    assert.equal(1, result.status)
    expect.contains(result.stderr, "timeout", "send")
  end)

  on_cuda("lets a ring start its sends before it receives, although they must connect first", function()
    job.on_ranks(3, function(rank, world, device)
      for round = 1, 2 do
        local sending = dist.send(lk.ones({ 5 }, { device = device }) * (rank + round), (rank + 1) % world,
          { async = true })
        local received = dist.recv(lk.empty({ 5 }, { device = device }), (rank - 1) % world)
        sending:wait()
        expect.equal((rank - 1) % world + round, received:mean())
      end
    end, { timeout = 60 })
  end)

  on_cuda("goes on with a collective while its host waits at a barrier", function()
    job.on_ranks(2, function(rank, _, device)
      local values = dist.all_reduce(dist.all_reduce(lk.ones({}, { device = device })))
      if rank == 0 then
        expect.equal(4, values)
      end
      dist.barrier()
    end, { timeout = 60 })
  end)
end)
