---@meta
-- Declares the bindings in lua/bind/scopes.c, for autocast.

---@class lk.Core
---@field autocast_scope_key lightuserdata
---@field is_autocast_enabled fun(): boolean
