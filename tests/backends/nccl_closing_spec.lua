-- NCCL's abort and destroy block: on the other ranks of the host, and on any kernel that is still spinning.
local expect = require("support.expect")
local gpu = require("backends.gpu")
local job = require("support.job")
local process = require("support.process")
local lk = require("lockstep")
local dist = lk.dist

--- Makes a group whose GPUs are connected, so that its later calls launch without waiting for a peer.
local function connected(ranks, device)
  local group = dist.new_group(ranks)
  if group:rank() >= 0 then
    dist.all_reduce(lk.ones({ 4 }, { device = device }), { group = group }):tolist()
  end
  return group
end

local TRACED = { env = gpu.TRACED.env, timeout = 20 }

describe("Closing NCCL's communicators #device", function()
  local on_cuda, on_simulator = gpu.spec_makers(it, pending)

  on_simulator("frees all of them, though the ranks opened them in different orders #simulator", function()
    local result = job.on_ranks(3, function(rank, world, device)
      local sending = dist.send(lk.ones({ 5 }, { device = device }), (rank + 1) % world, { async = true })
      dist.recv(lk.empty({ 5 }, { device = device }), (rank - 1) % world)
      sending:wait()
    end, TRACED)
    for rank = 0, 2 do
      local calls = gpu.traced_calls(result, rank).start
      assert.same({ 2, 2 }, { calls.ncclCommDestroy, calls["communicator freed"], calls.ncclCommAbort })
    end
  end)

  on_cuda("lets a rank exit while another goes on alone", function()
    job.on_ranks(2, function(rank, _, device)
      connected({ 0, 1 }, device)
      local pids = dist.all_gather_object((process.ids()))
      if rank == 0 then
        assert.same({}, process.survivors({ pids[2] }, 10))
      end
    end, { timeout = 20 })
  end)

  on_cuda("raises when a peer dies with two groups waiting for it", function()
    local result = job.attempt(2, function(rank, _, device)
      local first, second = connected({ 0, 1 }, device), connected({ 0, 1 }, device)
      dist.barrier()
      if rank == 1 then
        os.execute("sleep 0.2; kill -KILL " .. process.ids())
      end
      for _, group in ipairs({ first, second }) do
        dist.all_reduce(lk.ones({ 4 }, { device = device }), { group = group, async = true })
      end
      print("gave up: " .. expect.raises(lk.synchronize))
    end, { timeout = 20 })
    expect.contains(result.stdout, "[0] gave up: ", "rank 1 failed while others wait for it")
  end)

  on_cuda("raises while the peers are alive, and leaves an idle group in use", function()
    local result = job.attempt(2, function(rank, _, device)
      local failing, idle = connected({ 0, 1 }, device), connected({ 0, 1 }, device)
      lk.synchronize()
      lk.sleep(rank) -- so that it is late, and not part of a deadlock
      if rank == 0 then
        dist.init({ timeout = 0.3 })
        expect.raises(function()
          dist.all_reduce(lk.ones({ 4 }, { device = device }), { group = failing }):tolist()
        end, "timeout", "rank 1: has not arrived")
        dist.init({ timeout = 60 })
      end
      print("sum", dist.all_reduce(lk.ones({}), { group = idle }):item())
    end, { timeout = 20 })
    expect.contains(result.stdout, "[0] sum\t2.0")
  end)

  on_simulator("aborts a busy group together with a failed one, and tells its members why #simulator", function()
    local result = job.on_ranks(3, function(rank, _, device)
      local failing, busy = connected({ 0, 1 }, device), connected({ 0, 2 }, device)
      local values = lk.ones({ 4 }, { device = device })
      dist.barrier()
      local work = rank == 0 and dist.all_reduce(values, { group = busy, async = true })
      if rank < 2 then
        expect.raises(function()
          dist.all_reduce(lk.ones({ 4 + rank }, { device = device }), { group = failing }):tolist()
        end, "collective mismatch")
      end
      dist.barrier()
      if rank == 2 then
        expect.raises(function()
          dist.all_reduce(values, { group = busy }):tolist()
        end, "rank 0 could not do its part", "collective mismatch")
      end
      pcall(work and work.wait, work)
      dist.barrier()
    end, TRACED)
    local calls = gpu.traced_calls(result, 0).start
    assert.same({ 2, 2 }, { calls.ncclCommAbort, calls["communicator freed"] })
  end)

  on_cuda("does not keep a rank from exiting with a failure while its peer sleeps", function()
    local result = job.attempt(2, function(rank, _, device)
      connected({ 0, 1 }, device)
      lk.sleep(rank * 100)
      os.exit(3)
    end, { timeout = 20 })
    expect.contains(result.stderr, "rank 0", "status 3")
  end)
end)
