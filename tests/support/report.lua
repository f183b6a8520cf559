-- busted's output for the scripts: a line for each file, then what was skipped and what failed.
-- Use it with `--output support.report`. With `-Xoutput FILE` the totals go there, as `PASSED FAILED SKIPPED`.
local system = require("system")

local function place(result)
  local trace = result.element.trace
  return trace and trace.short_src and ("%s:%s: "):format(trace.short_src, trace.currentline) or ""
end

local function describe_message(message)
  return type(message) == "table" and require("pl.pretty").write(message) or tostring(message)
end

return function(options)
  local busted = require("busted")
  local handler = require("busted.outputHandlers.base")()

  -- An error outside any test, as in a file that does not load, counts as a failure.
  local function counts()
    return handler.successesCount, #handler.failures + #handler.errors, handler.pendingsCount
  end

  local before, is_empty
  -- The filters stop what they leave out from reaching later subscribers, and have all subscribed by now.
  busted.subscribe({ "suite", "start" }, function()
    for _, kind in ipairs({ "describe", "it", "pending" }) do
      busted.subscribe({ "register", kind }, function()
        is_empty = false
        return nil, true
      end, { priority = 1 })
    end
    return nil, true
  end)

  busted.subscribe({ "file", "start" }, function()
    before, is_empty = { time = system.monotime(), counts() }, true
    return nil, true
  end)

  busted.subscribe({ "file", "end" }, function(file)
    if is_empty and select(2, counts()) == before[2] then
      busted.publish({ "error", "file" }, file, nil, "this file holds no spec", {})
    end
    local passed, failed, skipped = counts()
    passed, failed, skipped = passed - before[1], failed - before[2], skipped - before[3]
    local total = passed + failed + skipped
    if total > 0 then
      local verdict = failed > 0 and "FAIL" or passed > 0 and "ok" or "skip"
      local seconds = system.monotime() - before.time
      io.write(("%-4s %-56s %4d of %-4d %6.1f s\n"):format(verdict, file.name, passed, total, seconds))
      io.flush()
    end
    return nil, true
  end)

  busted.subscribe({ "exit" }, function()
    for _, result in ipairs(handler.pendings) do
      io.write("skipped: ", result.name, result.message and (" (%s)"):format(result.message) or "", "\n")
    end
    for _, results in ipairs({ handler.failures, handler.errors }) do
      for _, result in ipairs(results) do
        io.write(("\nFAILED %s%s\n%s\n"):format(place(result), result.name, describe_message(result.message)))
        if result.isError and result.trace and result.trace.traceback then
          io.write((result.trace.traceback:gsub("^\n", "")), "\n")
        end
      end
    end
    if options.arguments[1] then
      local file <close> = assert(io.open(options.arguments[1], "w"))
      file:write(("%d %d %d\n"):format(counts()))
    else
      io.write(("passed %d, failed %d, skipped %d\n"):format(counts()))
    end
    io.flush()
    return nil, true
  end)

  return handler
end
