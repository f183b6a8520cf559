-- Deadlocks in real jobs, which show that ranks publish the right waits. tests/watchdog has the search itself.
local expect = require("support.expect")
local gpu = require("backends.gpu")
local job = require("support.job")
local lk = require("lockstep")
local dist = lk.dist

local LIMIT = { timeout = 30 }

local function expect_deadlock(ranks, body, ...)
  local result = job.attempt(ranks, body, LIMIT)
  assert.equal(1, result.status)
  expect.contains(result.stderr, "deadlock: ", "deadlock_spec.lua:", ...)
  assert.equal(1, select(2, result.stderr:gsub("deadlock: ", "")), result.stderr)
end

describe("a cycle of waits #device", function()
  local _, on_simulator = gpu.spec_makers(it, pending)

  it("of two recvs raises on both ranks, long before the timeout", function()
    job.on_ranks(2, function(rank, _, device)
      local t = lk.zeros({ 2 }, { device = device })
      dist.barrier()
      expect.raises(function() dist.recv(t, 1 - rank):tolist() end, "deadlock: ranks 0-1 wait for each other",
        "rank 0: waiting for rank 1 in recv(", "rank 1: waiting for rank 0 in recv(")
    end, LIMIT)
  end)

  for _, state in ipairs({ "new", "used" }) do
    it(("may be round a ring of %s communicators, and names only its own ranks"):format(state), function()
      expect_deadlock(5, function(rank, _, device)
        local t = lk.zeros({ 2 }, { device = device })
        if rank < 4 and state == "used" then
          local sending = dist.send(t:clone(), (rank - 1) % 4, { async = true })
          dist.recv(t, (rank + 1) % 4)
          sending:wait()
        end
        if rank < 4 then
          dist.recv(t, (rank + 1) % 4)
          dist.send(t, (rank - 1) % 4):tolist()
        end
        dist.barrier()
      end, "ranks 0-3 wait for each other", "4, because:") -- on a busy machine, others are stopped too
    end)

    it(("may cross two %s groups"):format(state), function()
      expect_deadlock(2, function(rank, _, device)
        local groups, t = { dist.new_group({ 0, 1 }), dist.new_group({ 0, 1 }) }, lk.ones({ 3 }, { device = device })
        for _, group in ipairs(state == "used" and groups or {}) do
          dist.all_reduce(t, { group = group })
        end
        dist.all_reduce(t, { group = groups[1 + rank] })
        dist.all_reduce(t, { group = groups[2 - rank] }):tolist()
      end, "rank 0: waiting for rank 1", ", in group 1\n", "rank 1: waiting for rank 0", ", in group 2\n")
    end)
  end

  it("may join a barrier to a collective of another group", function()
    expect_deadlock(2, function(rank, _, device)
      local options, t = { group = dist.new_group({ 0, 1 }) }, lk.ones({ 3 }, { device = device })
      dist.all_reduce(t, options)
      return rank == 0 and dist.all_reduce(t, options):tolist() or dist.barrier()
    end, "rank 0: waiting for rank 1 in all_reduce(", "rank 1: waiting for rank 0 in barrier()")
  end)

  on_simulator("aborts the communicators #simulator", function()
    local result = job.attempt(2, function(rank, _, device)
      local t = dist.all_reduce(lk.ones({ 3 }, { device = device }))
      dist.all_reduce(t, { group = dist.new_group({ 0, 1 }) })
      return rank == 0 and dist.all_reduce(t):tolist() or dist.recv(lk.ones({ 1 }), 0)
    end, gpu.TRACED)
    expect.contains(result.stderr, "deadlock")
    for rank = 0, 1 do
      assert.equal(2, gpu.traced_calls(result, rank).start.ncclCommAbort)
    end
  end)

  it("is not seen where a slow rank makes others wait for each other in turn", function()
    job.on_ranks(3, function(rank, _, device)
      local t, pair = lk.ones({ 2 }, { device = device }), dist.new_group({ 0, 1 })
      for _ = 1, 2 do
        lk.sleep(rank == 2 and 0.4 or 0)
        if rank > 0 then
          (rank == 1 and dist.recv or dist.send)(t, 3 - rank)
        end
        if rank < 2 then
          dist.all_reduce(t, { group = pair })
        end
        dist.all_reduce(t):tolist()
      end
      expect.equal({ 25, 25 }, t)
    end, LIMIT)
  end)
end)

describe("a cycle of waits on the CPU", function()
  it("may be two sends that are too large to buffer", function()
    expect_deadlock(2, function(rank)
      dist.send(lk.ones({ 1 << 20 }), 1 - rank)
    end, "rank 0: waiting for rank 1 in send(")
  end)

  it("may be more small sends than can be buffered", function()
    expect_deadlock(2, function(rank)
      for _ = 1, 100 do
        dist.send(lk.ones({ 0 }), 1 - rank)
      end
    end, "in send(")
  end)

  it("may hold a rank that is exiting", function()
    expect_deadlock(2, function(rank)
      dist.recv(lk.ones({ 1 }), 1 - rank, { async = true })
    end, "never waited for")
  end)

  for _, thread in ipairs({ "0", "1" }) do
    it("is not seen in async calls or eager sends, with LOCKSTEP_COMM_THREAD=" .. thread, function()
      job.on_ranks(3, function(rank)
        local groups = { dist.new_group({ 0, 1, 2 }), dist.new_group({ 0, 1, 2 }) }
        local first, second = groups[1 + rank % 2], groups[2 - rank % 2]
        local large, small = lk.ones({ 1 << 19 }), lk.ones({ 1 << 19 })
        lk.sleep(rank == 2 and 0.4 or 0)
        local crossed = dist.all_reduce(large, { group = first, async = true })
        dist.all_reduce(small, { group = second })
        expect.equal(3, crossed:wait():mean())

        -- Rank 0's sends stall until rank 1 takes the first, which it does only once it is in the barrier.
        local t, receiving = lk.ones({ 1 }), nil
        for _ = 1, rank == 0 and 5 or 0 do
          dist.send(t, 1)
        end
        if rank == 1 then
          lk.sleep(0.2)
          receiving = dist.recv(t, 0, { async = true })
        end
        lk.sleep(rank == 2 and 0.6 or 0)
        dist.barrier()
        for _ = 1, receiving and receiving:wait() and 4 or 0 do
          dist.recv(t, 0)
        end
      end, { env = { LOCKSTEP_COMM_THREAD = thread }, timeout = 30 })
    end)
  end
end)
