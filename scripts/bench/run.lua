-- Times Lockstep beside PyTorch: lockstep scripts/bench/run.lua --help
-- Machines are noisy, so the two take turns within one run, and the result is a ratio of medians.
local argparse = require("argparse")
package.path = ("%s;%s../train/?.lua"):format(package.path, arg[0]:match("^.*/") or "")
local outputs = require("outputs")
local plot = require("plot")
local report = require("report")
local scaling = require("scaling")
local sides = require("sides")
local workloads = require("workloads")

---@param text string
---@return integer?
local function count(text)
  return math.tointeger(tonumber(text:match("^[1-9]%d*$") or ""))
end

---@param text string
---@return number?
local function duration(text)
  return tonumber(text:match("^[%d.]+$") or "")
end

local parser = argparse("run.lua", "Times Lockstep beside PyTorch, with one thread a rank.")
parser:argument("workload", "Names, or their beginnings. Default: all that have a target on the device."):args("*")
parser:option("--device", "cpu or cuda.", "cpu", { cpu = "cpu", cuda = "cuda" })
parser:option("-n --ranks", "Default: 2 on the CPU, 1 on CUDA.", nil, count)
parser:option("--python", "A Python that has PyTorch.", "python3")
parser:option("--mpicc", "Open MPI's compiler.", "mpicc")
parser:option("--plot", "Draw the ratios in this SVG file.")
parser:option("--rounds", "Jobs for each side and workload.", "5", count)
parser:option("--seconds", "Roughly how long each job is timed for.", "1", duration)
local settings = parser:parse(arg)
settings.folder = arg[0]:match("^(.*)/") or "."
settings.ranks = settings.ranks or settings.device == "cuda" and 1 or 2

local names, is_used = {}, {}

---@generic T: bench.Workload|bench.Change
---@param rows T[]
---@param is_default fun(row: T): any
---@return T[]
local function chosen_of(rows, is_default)
  local chosen = {}
  for _, row in ipairs(rows) do
    local is_chosen = #settings.workload == 0 and is_default(row)
    for _, beginning in ipairs(settings.workload) do
      if row.name:sub(1, #beginning) == beginning then
        is_chosen, is_used[beginning] = true, true
      end
    end
    names[#names + 1], chosen[#chosen + 1] = row.name, is_chosen and row or nil
  end
  return chosen
end

local on_cpu = settings.device == "cpu"
local chosen = chosen_of(workloads, function(workload) return workload.target[settings.device] end)
local changes = chosen_of(scaling, function() return on_cpu end)
for _, beginning in ipairs(settings.workload) do
  if not is_used[beginning] then
    parser:error(("there is no workload '%s'; choose from %s"):format(beginning, table.concat(names, ", ")))
  end
end

local pytorch_version, pytorch_absence = sides.find_pytorch(settings)
if not pytorch_version then
  print(("PyTorch is not measured: %s. Name another Python with --python."):format(pytorch_absence))
  if settings.plot then
    outputs.set_aside(settings.plot)
    parser:error("--plot needs PyTorch")
  end
end
local mpi_version, mpi_absence
if on_cpu then
  mpi_version, mpi_absence = sides.build_mpi(settings, settings.mpicc)
end
local _ <close> = setmetatable({}, { __close = function() os.remove(settings.mpi_program or "") end })
if mpi_absence then
  print(("Open MPI is not measured: %s."):format(mpi_absence))
end

---@param name string
local function announce(name)
  io.stderr:write(("Timing %s\n"):format(name))
end

local results, outcomes = {}, {}
for index, workload in ipairs(chosen) do
  announce(workload.name)
  local result = { workload = workload, lockstep = {}, pytorch = {}, mpi = {} }
  for round = 1, settings.rounds do
    result.lockstep[round] = sides.measure(sides.lockstep, workload, settings)
    result.pytorch[round] = pytorch_version and sides.measure(sides.pytorch, workload, settings)
    result.mpi[round] = mpi_version and workload.against_mpi and sides.measure(sides.mpi, workload, settings)
  end
  results[index] = result
end
for index, change in ipairs(changes) do
  announce(change.name)
  local outcome = { change = change, before = {}, after = {} }
  for round = 1, settings.rounds do
    outcome.before[round] = sides.measure(sides.lockstep, change.before, settings)
    outcome.after[round] = sides.measure(sides.lockstep, change.after, settings)
  end
  outcomes[index] = outcome
end

local peers = {}
peers[#peers + 1] = pytorch_version and "PyTorch " .. pytorch_version
peers[#peers + 1] = mpi_version and "Open MPI " .. mpi_version
local beside = #peers > 0 and "beside " .. table.concat(peers, " and ") or "alone"
print(("\nLockstep %s. Device: %s. Ranks: %d. Rounds: %d."):format(
  beside, settings.device, settings.ranks, settings.rounds))
local tables = { report.table(results, settings.device), report.mpi_table(results), report.changes(outcomes) }
for _, text in ipairs(tables) do
  io.write(text == "" and "" or "\n" .. text .. "\n")
end
print("\nTimes are medians, and the spread is the range of the rounds over the median.")
print("Peak is the resident host memory of the largest rank. A pair of figures is in the order of the times.")
if settings.plot then
  local file <close> = assert(io.open(settings.plot, "w"))
  assert(file:write(plot(results, settings.device)))
end
