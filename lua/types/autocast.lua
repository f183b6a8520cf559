---@meta
-- What lua/bind/scopes.c adds to the C module for autocast.

---@class lk.Core
---@field autocast_scope_key lightuserdata
---@field is_autocast_enabled fun(): boolean
