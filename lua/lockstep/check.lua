--- Checks of arguments and options for the library's Lua functions.
local core = require("lockstep.core")
local errors = require("lockstep.errors")

local check = {}

---@class lk.Kind
---@field description string
---@field accepts fun(value: any): boolean

---@param description string
---@param accepts fun(value: any): boolean
---@return lk.Kind
function check.kind(description, accepts)
  return { description = description, accepts = accepts }
end

---@param name string
---@return lk.Kind
local function of_type(name)
  return check.kind("a " .. name, function(value)
    return type(value) == name
  end)
end

---@param description string
---@param least number
---@param most number
---@param whole? boolean
---@return lk.Kind
function check.range(description, least, most, whole)
  return check.kind(description, function(value)
    return type(value) == "number" and value >= least and value <= most and (not whole or math.tointeger(value) ~= nil)
  end)
end

---@param ... string
---@return lk.Kind
function check.one_of(...)
  local choices = {}
  for _, choice in ipairs({ ... }) do
    choices[choice] = true
  end
  return check.kind('one of "' .. table.concat({ ... }, '", "') .. '"', function(value)
    return choices[value] == true
  end)
end

check.boolean = of_type("boolean")
check.string = of_type("string")
check.table = of_type("table")
check.func = of_type("function")
check.callable = check.kind("a function", function(value)
  local metatable = getmetatable(value)
  return type(value) == "function" or type(metatable) == "table" and metatable.__call ~= nil
end)
check.tensor = check.kind("a tensor", core.is_tensor)
check.integer = check.range("an integer", -math.huge, math.huge, true)
check.count = check.range("an integer that is not negative", 0, math.huge, true)
check.positive_integer = check.range("a positive integer", 1, math.huge, true)
check.non_negative = check.range("a finite number that is not negative", 0, 1e308)
check.positive = check.range("a positive number", 1e-308, math.huge)
check.probability = check.range("a number from 0 to 1", 0, 1)
check.anything = check.kind("anything", function()
  return true
end)

---@generic T
---@param name string the function
---@param what string the argument
---@param value T
---@param kind lk.Kind
---@return T
function check.argument(name, what, value, kind)
  if not kind.accepts(value) then
    local advice = kind == check.tensor and type(value) == "boolean" and "; " .. errors.EQUALITY or ""
    errors.raise(name, "%s must be %s, got %s%s", what, kind.description, errors.describe(value), advice)
  end
  return value
end

--- A named field, or what follows a gap, would be passed over in silence.
check.list = check.kind("a list with no gaps and no named fields", function(value)
  local entries = 0
  for _ in next, type(value) == "table" and value or {} do
    entries = entries + 1
  end
  return type(value) == "table" and entries == #value
end)

local NO_OPTIONS = setmetatable({}, { __newindex = error })

---@param kinds table<string, lk.Kind>
---@return string[]
local function sorted_keys(kinds)
  local keys = {}
  for key in next, kinds do
    keys[#keys + 1] = key
  end
  table.sort(keys)
  return keys
end

--- Returns the options, or an empty table that must not be changed. If some are PyTorch's and have no meaning here, it
--- returns a copy without those.
---@param name string
---@param options any
---@param kinds table<string, lk.Kind>
---@return table<string, any>
function check.options(name, options, kinds)
  if options == nil then
    return NO_OPTIONS
  end
  local has_foreign = false
  for key, value in next, check.argument(name, "the options", options, check.table) do
    if kinds[key] then
      check.argument(name, key, value, kinds[key])
    else
      errors.admit_option(name, key, value, sorted_keys(kinds))
      has_foreign = true
    end
  end
  if not has_foreign then
    return options
  end
  local own = {}
  for key in next, kinds do
    own[key] = options[key]
  end
  return own
end

--- For a function that takes no further arguments where PyTorch's has some, so that none is ignored.
---@param name string
function check.nothing(name, extra)
  if type(extra) == "table" then
    check.options(name, extra, {})
  elseif extra ~= nil then
    errors.raise(name, "does not take %s as an argument", errors.describe(extra))
  end
end

return check
