--- Runs one side of a reproduction as a job, and judges how it ended.
local core = require("lockstep.core")

local RANK_SCRIPT = assert(package.searchpath("lockstep.repro.rank", package.path))

---@class lk.Trial
---@field passed boolean
---@field verdict string completes "The faulty side ..."
---@field output string what the ranks printed
---@field report string the launcher's account of a failure

--- Tells whether a report has the expected text. The file's own name does not count, or timeout.lua would always
--- satisfy `expect = "timeout"`.
---@param report string
---@param expect string
---@param path string
---@return boolean
local function mentions(report, expect, path)
  if not expect:find(".lua", 1, true) then
    local function literally(text)
      return (text:gsub("%p", "%%%0"))
    end
    -- Lua shortens a long path to "...tail".
    report = report:gsub(literally(path), ""):gsub("%.%.%.%S*" .. literally(path:match("[^/]*$")), "")
  end
  return report:find(expect, 1, true) ~= nil
end

---@param job lk.Subprocess
---@param side "faulty"|"right"
---@param expect string
---@param path string
---@return boolean passed, string verdict
local function judge(job, side, expect, path)
  if job.status > 1 then
    return false, ("could not be run: its launcher ended with status %d"):format(job.status)
  elseif side == "right" then
    return job.status == 0, job.status == 0 and "succeeded" or "failed, but should have succeeded"
  elseif job.status == 0 then
    return false, ('succeeded, but should have failed with "%s"'):format(expect)
  elseif not mentions(job.errors, expect, path) then
    return false, ('failed, but its report lacks the expected "%s"'):format(expect)
  end
  return true, ('failed as expected, with "%s"'):format(expect)
end

---@param path string
---@param repro lk.Repro
---@param side "faulty"|"right"
---@param options { device: string, timeout: number }
---@return lk.Trial
return function(path, repro, side, options)
  -- Collectives time out in half the job's time, so that a hang ends in a report that names the ranks.
  local job = core.run_subprocess({
    core.program_path(), "run", "--standalone", "-n", tostring(repro.ranks), "--device", options.device, "--share-gpu",
    "--timeout", tostring(options.timeout / 2), RANK_SCRIPT, path, side,
  }, options.timeout)
  local passed, verdict = false, ("was stopped at the time limit of %g s (see --timeout)"):format(options.timeout)
  if not job.timed_out then
    passed, verdict = judge(job, side, repro.expect, path)
  end
  return { passed = passed, verdict = verdict, output = job.output, report = job.errors }
end
