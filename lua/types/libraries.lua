---@meta

---@alias lk.Library "matmul"|"convolution"
---@alias lk.Precision "highest"|"high"|"medium"

---@class lk.Core
---@field get_precision fun(library: lk.Library): lk.Precision
---@field set_precision fun(library: lk.Library, precision: lk.Precision)
---@field fallback_stats fun(): table<lk.Library, { retried: integer, plain: integer }>
