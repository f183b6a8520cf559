--- In one process every row of a batch gets a dropout mask of its own, so ranks that were seeded alike must not share
--- theirs. During a wrapper's forward, each draws from its own lane of the generator (core/base/generator.h).
local core = require("lockstep.core")

local draws = {}

local set_lane = core.set_random_lane

local leaving = setmetatable({}, {
  __close = function()
    set_lane(0)
  end,
})

--- The lane for a wrapper's forwards, or nil if it draws from the common stream.
---@param group lk.Group
---@param options lk.DDPOptions
---@return integer?
function draws.lane(group, options)
  return not options.same_draws and group:size() > 1 and group:rank() + 1 or nil
end

--- A wrapper that runs inside another's forward keeps that one's lane.
---@param lane? integer
---@return table? guard which returns to the common stream
function draws.enter(lane)
  if not lane then
    return nil
  end
  local outer = set_lane(lane)
  if outer == 0 then
    return leaving
  end
  set_lane(outer)
  return nil
end

return draws
