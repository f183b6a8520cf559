--- Handles settings that are either one number, or one for each axis, such as the rows and the columns.
local check = require("lockstep.check")

local sizes = {}

local SEVERAL = { " or a list of one", " or a pair of them", " or three of them" }

--- The kind of a setting that is one number, or has one for each axis.
---@param each lk.Kind
---@param axes integer from 1 to 3
---@return lk.Kind
function sizes.kind(each, axes)
  return check.kind(each.description .. SEVERAL[axes], function(value)
    if not check.list.accepts(value) then
      return each.accepts(value)
    end
    for axis = 1, axes do
      if not each.accepts(value[axis]) then
        return false
      end
    end
    return #value == axes
  end)
end

sizes.positive = sizes.kind(check.positive_integer, 2)
sizes.count = sizes.kind(check.count, 2)

--- In adaptive pooling, a size that is nil stays as the input has it.
sizes.output = check.kind(sizes.count.description .. ", of which either may be nil", function(value)
  for key, entry in next, type(value) == "table" and value or { value } do
    if key ~= 1 and key ~= 2 or not check.count.accepts(entry) then
      return false
    end
  end
  return value ~= nil
end)

---@param value number|number[]
---@param axes integer
---@return integer[]
function sizes.each(value, axes)
  local list = {}
  for axis = 1, axes do
    list[axis] = math.tointeger(type(value) == "table" and value[axis] or value)
  end
  return list
end

--- Formats a size. A list of equal numbers is shown as one.
---@param value any
---@return string
function sizes.show(value)
  if type(value) ~= "table" then
    return tostring(value)
  end
  local shown, are_equal = {}, true
  for axis = 1, math.max(#value, value[2] and 2 or 1) do
    shown[axis], are_equal = tostring(value[axis]), are_equal and value[axis] == value[1]
  end
  return are_equal and shown[1] or ("{%s}"):format(table.concat(shown, ", "))
end

--- Formats those settings of a layer that are not at their defaults.
---@param layer lk.Module
---@param settings lk.Setting[]
---@return string
function sizes.show_settings(layer, settings)
  local shown = {}
  for _, setting in ipairs(settings) do
    local text = sizes.show(layer[setting[1]])
    if text ~= tostring(setting.default) then
      shown[#shown + 1] = ("%s = %s"):format(setting[1], text)
    end
  end
  return table.concat(shown, ", ")
end

return sizes
