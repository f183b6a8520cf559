---@meta
-- Declares the bindings in lua/bind/tensor/recompute.c, for the generator's lanes.

---@class lk.Core
---@field set_random_lane fun(lane: integer): integer
