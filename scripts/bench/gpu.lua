-- Times Lockstep beside PyTorch on one GPU: lockstep scripts/bench/gpu.lua --help
-- The two take turns, as in run.lua. Starting CUDA is slow, so one process times all the workloads of a round.
local argparse = require("argparse")
local gpu_workloads = require("gpu_workloads")
local report = require("report")
local sides = require("sides")

local parser = argparse("gpu.lua", "Times Lockstep beside PyTorch on one GPU.")
parser:argument("workload", "Names. Default: all but the two that wait for torch.compile."):args("*")
parser:option("--device", "The CPU only tries the scripts.", "cuda"):choices({ "cuda", "cpu" })
parser:option("--python", "A Python that has PyTorch.", "python3")
parser:option("--rounds", "Jobs for each side.", "5", function(text) return tonumber(text:match("^[1-9]%d*$")) end)
parser:option("--seconds", "Roughly how long each workload is timed for.", "1", tonumber)
parser:flag("--small", "Toy sizes, to try the scripts on the simulator.")
local settings = parser:parse(arg)
settings.folder, settings.ranks = arg[0]:match("^(.*)/") or ".", 1

---@return bench.GpuResult[]
local function choose()
  local chosen, names, known, wanted = {}, {}, {}, {}
  local all = gpu_workloads(settings.small)
  for index, workload in ipairs(all) do
    names[index], known[workload.name] = workload.name, workload
  end
  for _, name in ipairs(settings.workload) do
    if not known[name] then
      parser:error(("there is no workload '%s'; choose from %s"):format(name, table.concat(names, ", ")))
    end
    wanted[name], wanted.copy = true, wanted.copy or known[name].bytes ~= nil
  end
  for _, workload in ipairs(all) do
    if wanted[workload.name] or #settings.workload == 0 and not workload.on_request then
      chosen[#chosen + 1] = { workload = workload, lockstep = {}, pytorch = {} }
    end
  end
  return chosen
end

---@class bench.GpuResult
---@field workload bench.GpuWorkload
---@field lockstep bench.Sample[]
---@field pytorch bench.Sample[] empty when there is no PyTorch
local results = choose()

--- Adds a sample of one side to each result.
---@param side "lockstep"|"pytorch"
---@param program string
---@param script string
local function run_round(side, program, script)
  local words = { program, settings.folder .. "/" .. script, settings.device, settings.seconds }
  for _, result in ipairs(results) do
    words[#words + 1] = result.workload.job
  end
  local count = 0
  local succeeded, output = sides.capture(words, function(line)
    local seconds = tonumber(line:match("^result (%S+)\n"))
    if seconds then -- shown at once, so that a run which is cut short still tells something
      count = count + 1
      table.insert(results[count][side], { seconds = seconds })
      line = ("  %-20s %-8s %s\n"):format(results[count].workload.name, side, report.duration(seconds))
    end
    io.stderr:write(line) -- a warning may say that a slow path was timed
  end)
  if not succeeded or count < #results then
    error(("this failed: %s\n%s"):format(table.concat(words, " "), output), 0)
  end
end

---@param samples bench.Sample[]
---@return number
local function median(samples)
  return (report.summarise(samples, "seconds"))
end

---@param result bench.GpuResult
---@return string
local function spread(result)
  return #result.pytorch > 0 and report.spreads(result.lockstep, result.pytorch)
    or ("%.0f%%"):format(100 * select(2, report.summarise(result.lockstep, "seconds")))
end

---@param result bench.GpuResult
---@return string[]
local function step_row(result)
  local workload, seconds = result.workload, median(result.lockstep)
  local ratio = #result.pytorch > 0 and median(result.pytorch) / seconds or nil
  return {
    workload.name,
    report.duration(seconds),
    ratio and report.duration(ratio * seconds) or "",
    ratio and report.figure(ratio) .. " ×" or "",
    spread(result),
    ratio and report.verdict(workload.target, ratio >= workload.target) or "",
    workload.tokens and ("%.0f"):format(workload.tokens / seconds) or "",
  }
end

---@param result bench.GpuResult
---@param side "lockstep"|"pytorch"
---@return number
local function bandwidth(result, side)
  return result.workload.bytes / median(result[side])
end

---@param result bench.GpuResult
---@param copy bench.GpuResult
---@return string[]
local function bandwidth_row(result, copy)
  local target, share = result.workload.target, bandwidth(result, "lockstep") / bandwidth(copy, "lockstep")
  return {
    result.workload.name,
    report.figure(bandwidth(result, "lockstep") / 1e9),
    #result.pytorch > 0 and report.figure(bandwidth(result, "pytorch") / 1e9) or "",
    report.figure(share) .. " ×",
    spread(result),
    report.verdict(target, target and share >= target),
  }
end

local pytorch_version, pytorch_absence = sides.find_pytorch(settings)
if not pytorch_version then
  print(("PyTorch is not measured: %s. Name another Python with --python."):format(pytorch_absence))
end
for round = 1, settings.rounds do
  io.stderr:write(("Timing round %d\n"):format(round))
  run_round("lockstep", require("lockstep.core").program_path(), "gpu_lockstep.lua")
  if pytorch_version then
    run_round("pytorch", settings.python, "gpu_pytorch.py")
  end
end

local steps = { { "Workload", "Lockstep", "PyTorch", "Ratio", "Spread", "Target", "Tokens/s" } }
local bandwidths = { { "Workload", "Lockstep GB/s", "PyTorch GB/s", "Of a copy", "Spread", "Target" } }
local copy
for _, result in ipairs(results) do
  if result.workload.bytes then
    copy = copy or result
    bandwidths[#bandwidths + 1] = bandwidth_row(result, copy)
  else
    steps[#steps + 1] = step_row(result)
  end
end
print(("\nLockstep %s. Device: %s. Rounds: %d.%s"):format(pytorch_version and "beside PyTorch " .. pytorch_version
  or "alone", settings.device, settings.rounds, settings.small and " Toy sizes: the figures mean nothing." or ""))
for _, text in ipairs({ report.markdown(steps), report.markdown(bandwidths) }) do
  io.write(text == "" and "" or "\n" .. text .. "\n")
end
print("\nTimes are medians, and the spread is the range of the rounds over the median.")
print("Bandwidth counts each input and result once.")
