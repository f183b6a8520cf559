---@meta

---@class lk.Core
---@field load_plugin fun(path: string): lk.Op[]
