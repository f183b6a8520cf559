--- Handles a schedule's settings that are one number for all of an optimizer's groups, or a list with one for each.
local check = require("lockstep.check")
local errors = require("lockstep.errors")

local per_group = {}

---@param each lk.Kind
---@return lk.Kind
function per_group.kind(each)
  return check.kind(each.description .. ", or a list with one for each group", function(value)
    local accepted = true
    for _, entry in ipairs(check.list.accepts(value) and value or { value or false }) do
      accepted = accepted and each.accepts(entry)
    end
    return accepted
  end)
end

---@param name string
---@param optimizer any
---@param given table<string, any> the settings
function per_group.check_lengths(name, optimizer, given)
  local groups = type(optimizer) == "table" and optimizer.param_groups
  for key, value in next, type(groups) == "table" and given or {} do
    if type(value) == "table" and #value ~= #groups then
      errors.raise(name, "%s has %d entries, but the optimizer has %d groups", key, #value, #groups)
    end
  end
end

--- Returns nil for a group that was added after a list was given.
---@param setting number|number[]
---@param group integer
---@return number?
function per_group.value(setting, group)
  if type(setting) == "table" then
    return setting[group]
  end
  return setting
end

--- Returns the kinds of a schedule's settings, by name.
---@param settings lk.Setting[]
---@return table<string, lk.Kind>
function per_group.kinds_of(settings)
  local kinds = {}
  for _, setting in ipairs(settings) do
    kinds[setting[1]] = setting[2]
  end
  return kinds
end

return per_group
