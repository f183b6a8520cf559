--- Arguments that may be given in order, as in PyTorch, or by name in a last table.
local check = require("lockstep.check")
local errors = require("lockstep.errors")

---@class lk.Setting
---@field [1] string its name
---@field [2] lk.Kind
---@field default? any
---@field required? boolean

--- A list is a value, even one that starts with nil, and so is a module.
---@param last any
---@return boolean
local function holds_options(last)
  return type(last) == "table" and not check.callable.accepts(last) and last[1] == nil and last[2] == nil
    and last[3] == nil
end

---@param name string
---@param settings lk.Setting[]
---@param ... any the settings in order, and then a table of options
---@return table<string, any>
return function(name, settings, ...)
  local arguments, kinds, values = table.pack(...), {}, {}
  for _, setting in ipairs(settings) do
    kinds[setting[1]] = setting[2]
  end
  local count = arguments.n - (holds_options(arguments[arguments.n]) and 1 or 0)
  local options = check.options(name, arguments[count + 1], kinds)
  if count > #settings then
    errors.raise(name, "takes at most %d arguments before its table of options, got %d", #settings, count)
  end
  for i, setting in ipairs(settings) do
    local value = options[setting[1]]
    if i <= count and arguments[i] ~= nil then
      value = arguments[i]
    end
    if value ~= nil or setting.required then
      values[setting[1]] = check.argument(name, setting[1], value, setting[2])
    else
      values[setting[1]] = setting.default
    end
  end
  return values
end
