--- Runs a script in this process, as a world of one or as one rank of a job.
local core = require("lockstep.core")
local errors = require("lockstep.errors")

---@param failure any
---@return string
local function with_traceback(failure)
  local printable, message = pcall(tostring, failure)
  if type(failure) == "table" and not getmetatable(failure) and type(failure.message) == "string" then
    message = failure.message
  end
  local frames = errors.traceback(failure)
  local traceback = #frames > 0 and "\nstack traceback:\n" .. table.concat(frames, "\n") or ""
  return (printable and message or "an error that cannot be printed") .. traceback
end

---@param report string
---@return integer status
local function fail(report)
  io.stdout:flush()
  if not core.report_failure(report) then
    io.stderr:write(("lockstep: %s\n"):format(report))
    local rank, cause = core.first_cause()
    if rank then
      io.stderr:write(("lockstep: rank %d failed: %s\n"):format(rank, cause))
    end
  end
  core.abort_job()
  return 1
end

--- Peers may still need this rank's part of an async collective.
---@return integer status
local function finish()
  local ok, report = xpcall(core.finish_job, with_traceback)
  return ok and 0 or fail(report)
end

---@param path string
---@param arguments string[]
local function prepare_globals(path, arguments)
  local exit = os.exit
  rawset(os, "exit", function(status, close)
    local succeeded = status == nil or status == true or status == 0
    require("lockstep.scope").report_open_guards()
    if not succeeded then
      core.abort_job()
    end
    exit(succeeded and finish() or status, close)
  end)
  rawset(_G, "pairs", require("lockstep.pairs"))
  rawset(_G, "arg", table.move(arguments, 1, #arguments, 1, { [-1] = core.program_path(), [0] = path }))
  math.randomseed(core.initial_seed())
  warn("@on") -- or an error in a finalizer would pass unseen
  local folder = path:match("^(.*)/")
  if folder and not folder:find("[;?]") then
    package.path = ("%s;%s/?.lua;%s/?/init.lua"):format(package.path, folder, folder)
  end
  if core.is_launched() then
    io.stdout:setvbuf("no") -- so that a rank that is killed has lost nothing
  end
end

---@param path string
---@param arguments string[]
---@return integer status
return function(path, arguments)
  prepare_globals(path, arguments)
  core.watch_script()
  if core.spans_hosts() then -- they meet first, so that each hears of any failure on another
    local met, report = xpcall(core.world, with_traceback)
    if not met then
      return fail(report --[[@as string]])
    end
  end
  local chunk, problem = loadfile(path, "t") -- Lua does not verify bytecode, so a damaged file could crash it
  if not chunk then
    return fail(problem --[[@as string]])
  end
  local ok, report = xpcall(chunk, with_traceback, table.unpack(arguments))
  return ok and finish() or fail(report)
end
