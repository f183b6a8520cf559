local pure = require("watchdog.pure")
local spec = pure.spec_maker(it, pending)

describe("the first cause of a failed job", function()
  spec("is the rank that the others blame, even if they failed before it was seen to", function()
    assert.equal("lockstep: stopped ranks 0-1, 3, because:\n"
      .. "lockstep: rank 2 died: killed by signal 9 (SIGKILL, Killed)\n  last seen in step 3\n", pure.report_causes({
        { failed_as = 1, blames = 1, report = "rank 1 failed" },
        { failed_as = 2, blames = 2, report = "rank 2 failed" },
        { failed_as = 3, signal = 9, trail = "\n  last seen in step 3" },
        { stopped = true },
      }))
  end)

  spec("comes last among independent failures", function()
    assert.equal("lockstep: rank 0 exited with status 3\nlockstep: rank 1 failed: boom\n",
      pure.report_causes({ { failed_as = 2, exit_code = 3 }, { failed_as = 1, report = "boom" } }))
  end)

  spec("is told once for ranks with one message, or that each blame themselves", function()
    assert.equal("lockstep: ranks 0-1 failed: boom\nstack traceback: b\n", pure.report_causes({
      { failed_as = 2, report = "boom\nstack traceback: a" }, { failed_as = 1, report = "boom\nstack traceback: b" },
    }))
    assert.equal("lockstep: ranks 0-1 failed: a.lua:1: mismatch\n", pure.report_causes({
      { failed_as = 1, blames = 0, report = "a.lua:1: mismatch" },
      { failed_as = 2, blames = 1, report = "a.lua:2: mismatch" },
    }))
  end)

  spec("is the earliest failure where blame forms a cycle, or ends at a rank that finished", function()
    local cycle = { { failed_as = 2, blames = 1 }, { failed_as = 3, blames = 2 }, { failed_as = 1, blames = 0 } }
    assert.same({ 2, 2, 2 }, { pure.find_cause(cycle, 0), pure.find_cause(cycle, 1), pure.find_cause(cycle, 2) })
    assert.equal("lockstep: stopped rank 0, because:\nlockstep: rank 2 finished too soon, so rank 1 failed: b\n",
      pure.report_causes({
        { failed_as = 2, blames = 2, report = "a" }, { failed_as = 1, blames = 2, report = "b" }, { finished = true },
      }))
  end)

  local function shuffled_ranks(size)
    local ranks = {}
    for rank = 0, size - 1 do
      table.insert(ranks, math.random(rank + 1), rank)
    end
    return ranks
  end

  spec("is the fault that was planted, in random cascades that the launcher sees in any order", function()
    for seed = 1, 500 do
      math.randomseed(seed)
      local size, outcomes, origin, failed = math.random(1, 12), {}, {}, {}
      for _, rank in ipairs(shuffled_ranks(size)) do
        local fate = #failed == 0 and 1 or math.random(6)
        local blamed = fate > 2 and failed[math.random(#failed)] or nil
        outcomes[rank + 1] = fate == 2 and { stopped = true } or { blames = blamed, report = "error " .. rank }
        if fate ~= 2 then
          origin[rank], failed[#failed + 1] = origin[blamed] or rank, rank
        end
      end
      local seen, is_told, expected = 0, {}, ""
      for _, rank in ipairs(shuffled_ranks(size)) do
        local cause = origin[rank]
        if cause then
          seen = seen + 1
          outcomes[rank + 1].failed_as = seen
          local line = ("lockstep: rank %d failed: error %d\n"):format(cause, cause)
          expected = is_told[cause] and expected or line .. expected
          is_told[cause] = true
        end
      end
      for _, rank in ipairs(failed) do
        assert.equal(origin[rank], pure.find_cause(outcomes, rank), "seed " .. seed)
      end
      local report = pure.report_causes(outcomes)
      assert.equal(expected, (report:gsub("^lockstep: stopped [^\n]*\n", "")), "seed " .. seed)
      assert.same(pure.ranks_where(size, function(rank) return origin[rank] ~= rank end),
        pure.ranks_in(report:match("^lockstep: stopped ([^\n]*)") or ""), "seed " .. seed)
    end
  end)

  spec("is a rank that failed, and no rank goes unmentioned, whoever blames whom", function()
    for seed = 1, 500 do
      math.randomseed(seed)
      local size, outcomes, failed = math.random(1, 8), {}, {}
      for _, rank in ipairs(shuffled_ranks(size)) do
        outcomes[rank + 1] = { stopped = true }
        if #failed == 0 or math.random(4) > 1 then
          failed[#failed + 1] = rank
          outcomes[rank + 1] = { failed_as = #failed, blames = math.random(-1, size - 1), report = "error " .. rank }
        end
      end
      for _, rank in ipairs(failed) do
        assert.is_not_nil(outcomes[pure.find_cause(outcomes, rank) + 1].failed_as, "seed " .. seed)
      end
      local mentioned = pure.ranks_in((pure.report_causes(outcomes):gsub("error %d+", "")))
      table.sort(mentioned)
      assert.same(pure.ranks_where(size, function() return true end), mentioned, "seed " .. seed)
    end
  end)
end)
