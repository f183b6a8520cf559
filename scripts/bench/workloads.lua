-- What is measured, and how far ahead of PyTorch Lockstep aims to be.
-- To add a workload, add a row. A new kind also needs a function in lockstep_rank.lua and in pytorch_rank.py.
local jobs = require("jobs")

---@class bench.Workload: bench.Job
---@field name string
---@field target table<string, number> PyTorch's time over Lockstep's, on each device where it runs by default
---@field memory_target? number Lockstep's peak resident memory over PyTorch's, on the CPU
---@field against_mpi? boolean it must also be ahead of Open MPI

local KIB, MIB = 1 << 10, 1 << 20

---@param name string
---@param job bench.Job
---@param aims table
---@return bench.Workload
local function workload(name, job, aims)
  return jobs.with(jobs.with(job, aims), { name = name }) --[[@as bench.Workload]]
end

---@type bench.Workload[]
return {
  workload("start", jobs.all_reduce(4), { target = { cpu = 100 }, memory_target = 0.7, whole_job = true }),
  workload("allreduce-4KiB", jobs.all_reduce(4 * KIB), { target = { cpu = 100 }, memory_target = 0.7 }),
  workload("allreduce-1MiB", jobs.all_reduce(MIB), { target = { cpu = 10 }, memory_target = 0.7, against_mpi = true }),
  workload("allreduce-25MiB", jobs.all_reduce(25 * MIB),
    { target = { cpu = 3.5 }, memory_target = 0.7, against_mpi = true }),
  workload("mlp", jobs.mlp, { target = { cpu = 3.5, cuda = 3 }, memory_target = 0.25 }),
  workload("deep", jobs.stack(32, 47, 64), { target = { cpu = 8, cuda = 3 }, memory_target = 0.25 }),
  workload("wide", jobs.stack(16, 4, 2048), { target = { cpu = 2 }, memory_target = 0.7 }),
  workload("cnn", jobs.cnn, { target = { cpu = 2 }, memory_target = 0.7 }),
  workload("gpt", jobs.gpt(8), { target = { cpu = 1.4 }, memory_target = 0.7 }),
}
