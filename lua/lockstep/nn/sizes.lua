--- Handles settings that are either one number, or a pair for the rows and the columns.
local check = require("lockstep.check")

local sizes = {}

---@param each lk.Kind
---@return lk.Kind
local function one_or_pair(each)
  return check.kind(each.description .. " or a pair of them", function(value)
    if check.list.accepts(value) then
      return #value == 2 and each.accepts(value[1]) and each.accepts(value[2])
    end
    return each.accepts(value)
  end)
end

sizes.positive = one_or_pair(check.positive_integer)
sizes.count = one_or_pair(check.count)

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
---@return integer[]
function sizes.pair(value)
  local given = type(value) == "table" and value or { value, value }
  return { math.tointeger(given[1]), math.tointeger(given[2]) }
end

--- Formats a size. A pair of equal numbers is shown as one.
---@param value any
---@return string
function sizes.show(value)
  if type(value) ~= "table" then
    return tostring(value)
  end
  return value[1] == value[2] and tostring(value[1]) or ("{%s, %s}"):format(value[1], value[2])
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
