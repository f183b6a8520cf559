---@meta

---@class lk.Core
---@field versions fun(): string, string, string
