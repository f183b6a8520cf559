-- What the specs of the CUDA back end share.
local needs = require("support.needs")
local process = require("support.process")
local target = require("support.target")

local gpu = {}

local plugin = os.getenv("LOCKSTEP_CUDA_PLUGIN") or ""
gpu.is_simulated = target.type == "cuda" and plugin:match("%-sim%.so$") ~= nil

--- From busted's `it` and `pending`, makes an `it` for specs that need CUDA and one for those that need the simulator.
function gpu.spec_makers(it, pending)
  return needs(it, pending, target.type == "cuda", "needs CUDA"),
    needs(it, pending, gpu.is_simulated, "needs the simulator")
end

--- The path of the real plug-in beside this program, or nil if the build has none.
function gpu.real_plugin()
  local path = process.lockstep:gsub("/bin/[^/]*$", "/lib/liblockstep-cuda.so")
  local file <close> = io.open(path)
  return file and path
end

--- Options for a job whose simulator writes its costly calls to stderr. Under the lazy schedule every wait is seen.
gpu.TRACED = { env = { LOCKSTEP_SIM_TRACE = "1", LOCKSTEP_SIM_SCHEDULE = "lazy" }, timeout = 60 }

--- On a rank: begins a named part of the trace.
function gpu.begin_part(name)
  io.stderr:write("part: ", name, "\n")
end

--- How often a rank made each traced call, by part: `parts.start["cudaMalloc"]`. The first part is "start".
function gpu.traced_calls(result, rank)
  local part = {}
  local parts = { start = part }
  for line in result.stderr:gmatch("[^\n]+") do
    local author, text = line:match("^%[(%d+)%] (.*)")
    if tonumber(author or 0) == rank then
      local name, call = (text or line):match("^part: (.*)"), (text or line):match("^simulator: (.*)")
      if name then
        part = {}
        parts[name] = part
      elseif call then
        part[call] = (part[call] or 0) + 1
      end
    end
  end
  return parts
end

return gpu
