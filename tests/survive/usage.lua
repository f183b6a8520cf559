-- What a process holds.
local core = require("lockstep.core")
local lk = require("lockstep")
local process = require("support.process")

local usage = {}

--- A finalizer may release what only the next collection finds.
function usage.collect()
  for _ = 1, 4 do
    collectgarbage()
  end
end

function usage.tensor_bytes()
  usage.collect()
  return lk.memory_stats("cpu").live + lk.memory_stats("cpu:1").live
end

--- `pid` may be "self".
function usage.descriptors(pid)
  return #core.list_folder(("/proc/%s/fd"):format(pid))
end

function usage.of_process(pid)
  local status = process.read_file(("/proc/%s/status"):format(pid))
  return {
    descriptors = usage.descriptors(pid),
    threads = tonumber(status:match("Threads:%s*(%d+)")),
    resident_bytes = 1024 * status:match("VmRSS:%s*(%d+)"),
  }
end

return usage
