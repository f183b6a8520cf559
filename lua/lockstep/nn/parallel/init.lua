--- The steps of DataParallel, for scripts that arrange them differently.
local errors = require("lockstep.errors")
local scatter_gather = require("lockstep.nn.parallel.scatter_gather")

---@class lk.parallel
local parallel = {
  scatter = scatter_gather.scatter,
  replicate = require("lockstep.nn.parallel.replicate"),
  parallel_apply = require("lockstep.nn.parallel.apply").parallel_apply,
  gather = scatter_gather.gather,
  DataParallel = require("lockstep.nn.parallel.data_parallel"),
  DistributedDataParallel = require("lockstep.nn.ddp"),
}

return errors.export(parallel)
