--- Groups of ranks.
local check = require("lockstep.check")
local core = require("lockstep.core")
require("lockstep.errors")

local groups = {}

groups.kind = check.kind("a group, from dist.new_group", function(value)
  return type(value) == "userdata" and getmetatable(value) == "lockstep.Group"
end)

local world

--- While dist.verify runs the step as one process, this group stands in for every other.
---@type lk.Group?
groups.stand_in = nil

---@return lk.Group
function groups.world()
  world = world or core.world()
  return groups.stand_in or world
end

---@param given? lk.Group
---@return lk.Group
function groups.or_world(given)
  return groups.stand_in or given or groups.world()
end

--- Returns the group that was given, bare or as { group = }, or else the world.
---@param name string
---@param given? lk.Group|{ group?: lk.Group }
---@return lk.Group
function groups.resolve(name, given)
  if type(given) == "userdata" then
    return groups.or_world(check.argument(name, "the group", given --[[@as lk.Group]], groups.kind))
  end
  return groups.or_world(check.options(name, given, { group = groups.kind }).group)
end

return groups
