--- DataParallel trains on several devices from one process. This module offers its steps, for scripts that arrange them
--- differently: scatter the batch, replicate the module, apply the replicas, and gather the results.
---
--- A replica is a copy of a module that lasts for one forward. Its weights are computed from the original's and are
--- never leaves, so backward sums their gradients into the original. Only the first replica's changes to buffers are
--- kept.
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
