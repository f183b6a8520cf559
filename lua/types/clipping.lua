---@meta

---@class lk.Core
---@field square_sum fun(tensors: lk.Tensor[]): lk.Tensor?
---@field scale_each fun(tensors: lk.Tensor[], factor: lk.Tensor)
