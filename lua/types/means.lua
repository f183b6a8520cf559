---@meta

---@class lk.Core
---@field set_batch_share fun(rows: integer?, is_uneven: boolean?, allows_uneven: boolean?, loader: string?)
---@field swap_windows fun()
