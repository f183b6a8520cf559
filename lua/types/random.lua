---@meta
-- What lua/bind/replay.c adds to the C module for the generator's lanes.

---@class lk.Core
---@field set_random_lane fun(lane: integer): integer
