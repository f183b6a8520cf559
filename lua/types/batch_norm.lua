---@meta

--- After the name come running_mean, running_var, weight, bias, batches, momentum, eps, training, this rank's summary
--- and every rank's.
---@class lk.Core
---@field batch_norm fun(x: lk.Tensor, name: string, ...: any): lk.Tensor
---@field batch_norm_summary fun(x: lk.Tensor, name: string, ...: any): lk.Tensor
