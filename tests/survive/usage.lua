-- What a process holds.
local core = require("lockstep.core")
local lk = require("lockstep")
local process = require("support.process")

local usage = {}

--- The process's own device, and another of its type.
usage.DEVICES = { "cpu", "cpu:1" }
if lk.dist.device() ~= "cpu" then
  usage.DEVICES = { lk.dist.device(), lk.dist.device() == "cuda:0" and "cuda:1" or "cuda:0", "cpu", "cpu:1" }
end

--- A finalizer may release what only the next collection finds.
function usage.collect()
  for _ = 1, 4 do
    collectgarbage()
  end
end

function usage.tensor_bytes()
  usage.collect()
  local bytes = 0
  for _, device in ipairs(usage.DEVICES) do
    bytes = bytes + lk.memory_stats(device).live
  end
  return bytes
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
