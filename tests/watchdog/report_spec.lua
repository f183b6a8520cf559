local pure = require("watchdog.pure")
local spec = pure.spec_maker(it, pending)

local function waiting(awaited, call)
  return { number = 1, awaited = awaited, call = call or "recv()" }
end

local function lines(...)
  return table.concat({ ... }, "\n")
end

describe("a report of waits", function()
  spec("follows a chain to the late rank, which it puts first, and folds equal lines", function()
    local snapshot = {
      waiting({ 1 }),
      waiting({ 2 }),
      { place = "in sleep at a.lua:3", last_call = "#4 barrier()" },
      waiting({ 1 }),
      { state = "finished", silent = true },
      deadline = 1,
    }
    local ranks = lines(
      "  rank 2: has not arrived; in sleep at a.lua:3",
      "  ranks 0, 3: waiting for rank 1 in recv()",
      "  rank 1: waiting for rank 2 in recv()",
      "  rank 4: has finished")
    local calls = lines("last collectives:", "  rank 2:", "    #4 barrier()",
      "  ranks 0-1, 3: none", "  rank 4: unknown")
    assert.equal(lines("timeout: waited more than 600 s for rank 2:", ranks, calls),
      pure.report(snapshot, 0, "timeout"))
    assert.equal(lines("still waiting after 30 s for rank 2 (the timeout is 600 s):", ranks),
      pure.report(snapshot, 3, "slow"))
    assert.equal(lines("where the ranks are:", ranks, calls), pure.report(snapshot, 0, "status"))
  end)

  spec("looks behind a rank whose own wait has just timed out", function()
    local snapshot = { waiting({ 1 }), { timed_out = true, awaited = { 2 }, call = "recv()" }, { place = "running" } }
    assert.equal(lines("still waiting after 30 s for rank 2 (the timeout is 600 s):",
      "  rank 2: has not arrived; running",
      "  rank 0: waiting for rank 1 in recv()",
      "  rank 1: gave up waiting for rank 2 in recv()"), pure.report(snapshot, 0, "slow"))
  end)

  spec("does not believe the wait of a rank that is frozen", function()
    local snapshot = { waiting({ 1 }), waiting({ 2 }), { place = "running" }, deadline = 1 }
    snapshot[2].silent = true
    assert.matches("for rank 1:\n  rank 1: has not arrived; no answer (stopped, starting up, or cut off)\n",
      pure.report(snapshot, 0, "timeout"), 1, true)
  end)

  spec("blames nobody for a call that every rank has made", function()
    local wait = { number = 1, awaited = { 0, 1 }, all_arrived = true, call = "all_reduce()" }
    assert.equal(lines("still waiting after 30 s for the other ranks (the timeout is 600 s):",
      "  ranks 0-1: waiting for the end of all_reduce()"), pure.report({ wait, wait }, 0, "slow"))
  end)

  spec("of a deadlock shows only the ranks on the cycle", function()
    local snapshot = { waiting({ 2 }), waiting({ 0 }), waiting({ 0 }, "barrier()"), members = { 0, 2 } }
    assert.equal(lines("deadlock: ranks 0, 2 wait for each other in a cycle:",
      "  rank 0: waiting for rank 2 in recv()",
      "  rank 2: waiting for rank 0 in barrier()"), pure.report(snapshot, 0, "deadlock"))
  end)

  spec("is short among 256 ranks that all wait for different ones", function()
    local snapshot = { deadline = 1 }
    for rank = 0, 255 do
      snapshot[rank + 1] = rank == 240 and { place = "in sleep" } or waiting({ (rank + 1) % 256 })
      snapshot[rank + 1].last_call = "#1 recv() from " .. rank
    end
    local report = pure.report(snapshot, 0, "timeout")
    assert.matches("for rank 240:\n  rank 240: has not arrived; in sleep\n", report, 1, true)
    assert.matches("\n  not shown: ranks 11-239, 241-255\n", report, 1, true)
    assert.equal(25, select(2, report:gsub("\n", "")))
  end)

  spec("names the late ranks and accounts for every rank once, in random snapshots", function()
    local cut = 0
    for seed = 1, 300 do
      math.randomseed(seed)
      local size, snapshot, waits = math.random(2, 20), { deadline = 1 }, {}
      for rank = 0, size - 1 do
        local awaited = pure.ranks_where(size, function(other) return other ~= rank and math.random(size) <= 2 end)
        local kind = #awaited == 0 and "busy" or ({ "busy", "frozen", "timed out" })[math.random(10)] or "waiting"
        snapshot[rank + 1] = kind == "busy" and { place = "at line " .. math.random(2) } or {
          number = kind == "timed out" and 0 or 1,
          awaited = awaited,
          call = "recv()",
          silent = kind == "frozen",
          timed_out = kind == "timed out",
        }
        waits[rank] = {}
        for _, other in ipairs((kind == "waiting" or kind == "timed out") and awaited or {}) do
          waits[rank][other] = true
        end
      end
      local reaches = pure.closure(size, function(from, to) return waits[from][to] end)
      for _, rank in ipairs(pure.ranks_where(size, function(each) return next(waits[each]) end)) do
        local late = pure.ranks_where(size, function(other) return reaches[rank][other] and not next(waits[other]) end)
        local report, listed, shown = pure.report(snapshot, rank, "slow"), {}, {}
        assert.same(late, pure.ranks_in(report:match("s for (.-) %(")), "seed " .. seed)
        for line in report:gmatch("\n  ([^\n]*)") do
          local hidden = line:match("^not shown: (.*)")
          cut = cut + (hidden and 1 or 0)
          for _, other in ipairs(pure.ranks_in(hidden or line:match("^[^:]*"))) do
            listed[#listed + 1], shown[other] = other, not hidden and line
          end
        end
        table.sort(listed)
        assert.same(pure.ranks_where(size, function() return true end), listed, "seed " .. seed)
        for _, other in ipairs(late) do
          assert.matches("has not arrived", shown[other] or "hidden")
        end
      end
    end
    assert.is_true(cut > 50)
  end)
end)

describe("a slow wait", function()
  spec("is reported after its time, which Ctrl-Z restarts and a prompt suspends", function()
    local snapshot = { { number = 1, since = 100 }, {}, now = 129.9 }
    assert.equal("nothing", pure.slow_decide(snapshot, 0, 30))
    snapshot.now = 130
    assert.same({ "ask", "nothing" }, { pure.slow_decide(snapshot, 0, 30), pure.slow_decide(snapshot, 1, 30) })
    snapshot.resumed_at = 101
    assert.equal("nothing", pure.slow_decide(snapshot, 0, 30))
    snapshot.now, snapshot[2].held = 1000, true
    assert.equal("nothing", pure.slow_decide(snapshot, 0, 30))
  end)

  spec("is printed once the ranks have answered, or have had their time", function()
    local snapshot = { { number = 1, slow = "reporting" }, { silent = true }, now = 50, deadline = 51 }
    assert.equal("nothing", pure.slow_decide(snapshot, 0, 30))
    snapshot.now = 51.1
    assert.equal("print", pure.slow_decide(snapshot, 0, 30))
    snapshot.now, snapshot[2].silent = 50, false
    assert.equal("print", pure.slow_decide(snapshot, 0, 30))
  end)

  spec("does not count toward the timeout while a running rank is held or blocked by its output", function()
    local function paused_until(other)
      return pure.paused_until({ { number = 1 }, other, now = 9, resumed_at = 4 })
    end
    assert.same({ 4, 9, 9, 4 }, {
      paused_until({}), paused_until({ held = true }), paused_until({ blocked = true }),
      paused_until({ held = true, state = "failed" }),
    })
  end)

  spec("is printed once on each host, in random interleavings of the ranks' decisions", function()
    for seed = 1, 200 do
      math.randomseed(seed)
      local size, stages, hosts, prints, expected = math.random(2, 6), {}, {}, {}, {}
      for rank = 0, size - 1 do
        hosts[rank] = math.random(2)
        expected[hosts[rank]] = 1
      end
      local function decide(rank)
        local snapshot = { now = 100 }
        for other = 0, size - 1 do
          snapshot[other + 1] = { number = 1, slow = stages[other], remote = hosts[other] ~= hosts[rank] }
        end
        return pure.slow_decide(snapshot, rank, 30)
      end
      for round = 1, 8 do
        -- Any of the ranks may decide at once, before they see each other's decisions.
        local deciding, actions = pure.ranks_where(size, function() return math.random(3) > 1 end), {}
        for _, rank in ipairs(round > 4 and pure.ranks_where(size, function() return true end) or deciding) do
          actions[rank] = decide(rank)
        end
        for rank = 0, size - 1 do
          local action = actions[rank] or "nothing"
          stages[rank] = action == "ask" and "reporting" or action ~= "nothing" and "reported" or stages[rank]
          prints[hosts[rank]] = (prints[hosts[rank]] or 0) + (action == "print" and 1 or 0)
        end
      end
      assert.same(expected, prints, "seed " .. seed)
      assert.equal(size, #pure.ranks_where(size, function(rank) return stages[rank] == "reported" end))
    end
  end)
end)
