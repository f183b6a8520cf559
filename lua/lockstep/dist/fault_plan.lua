--- Checks the faults that `dist.fault` and `lockstep run --fault` are given.
local check = require("lockstep.check")
local core = require("lockstep.core")
local errors = require("lockstep.errors")

---@class lk.Fault
---@field action "kill"|"stall"|"delay"
---@field rank integer
---@field at? integer it strikes before this call of the rank's, counted from 1
---@field collective? string only calls of this kind count
---@field seconds? number of a delay

local plan = {}

local FIELDS = {
  action = check.one_of(table.unpack(core.fault_actions)),
  rank = check.count,
  at = check.positive_integer,
  collective = check.one_of(table.unpack(core.collective_names)),
  seconds = check.non_negative,
}

---@param name string what the user called
---@param fault any
---@param world_size integer
---@return lk.Fault
function plan.check(name, fault, world_size)
  check.options(name, check.argument(name, "the fault", fault, check.table), FIELDS)
  check.argument(name, "action", fault.action, FIELDS.action)
  check.argument(name, "rank", fault.rank, check.range(("from 0 to %d"):format(world_size - 1), 0, world_size - 1))
  if (fault.action == "delay") ~= (fault.seconds ~= nil) then
    errors.raise(name, fault.seconds and "only a delay takes seconds" or "a delay needs seconds")
  end
  return fault
end

--- Reads "kill:rank=1,at=3".
---@param text string
---@param world_size integer
---@return lk.Fault
function plan.parse(text, world_size)
  local action, fields = text:match("^([^:]*):?(.*)$")
  local fault = { action = action }
  for field in fields:gmatch("[^,]+") do
    local key, value = field:match("^([^=]+)=(.*)$")
    if not key or fault[key] then
      errors.raise("--fault", "expected the form kill:rank=1,at=3 with each field once, got '%s'", text)
    end
    fault[key] = tonumber(value) or value
  end
  return plan.check("--fault", fault, world_size)
end

return plan
