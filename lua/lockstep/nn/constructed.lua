--- Records the plain values that each module held when its constructor returned. A checkpoint compares them, since
--- weights of the right shapes may still have been trained for another model, such as one with other attention heads.
local is_plain_table = require("lockstep.shape").is_plain_table

local constructed = {}

local MOST_ENTRIES, DEEPEST = 128, 3 -- a larger or deeper table is taken for data
local SCALARS = { boolean = true, number = true, string = true }

local records, hidden = setmetatable({}, { __mode = "k" }), setmetatable({}, { __mode = "k" })

---@type table<function, string>?
local function_names

--- A module may be given its activation as a function of nn.functional. Any other function has no lasting name.
---@param fn function
---@return string?
local function function_name(fn)
  if not function_names then
    function_names = {}
    for name, known in next, require("lockstep.nn.functional") do
      if not function_names[known] or name < function_names[known] then
        function_names[known] = name
      end
    end
  end
  return function_names[fn]
end

---@param holder table
---@param depth integer
---@return table?
local function copy_scalars(holder, depth)
  local copy, count = {}, 0
  for key, value in next, holder do
    count = count + 1
    if count > MOST_ENTRIES and depth > 1 then
      return nil
    elseif SCALARS[type(value)] then
      copy[key] = value
    elseif depth < DEEPEST and is_plain_table(value) then
      copy[key] = copy_scalars(value, depth + 1)
    elseif type(value) == "function" then
      copy[key] = function_name(value)
    end
  end
  return next(copy) ~= nil and copy or nil
end

--- Whether a number or a string is one of the arguments, or an option in one.
---@param value any
---@param ... any
---@return boolean
local function was_given(value, ...)
  for place = 1, (type(value) == "number" or type(value) == "string") and select("#", ...) or 0 do
    local argument, count = select(place, ...), 0
    for _, given in next, type(argument) == "table" and argument or { argument } do
      count = count + 1
      if given == value then
        return true
      elseif count > MOST_ENTRIES then
        break
      end
    end
  end
  return false
end

--- The constructor's arguments that live on out of sight, as `heads` does in `self._heads = heads` and in
--- `self.split = function(x) return x:view(heads, -1) end`.
---@param module lk.Module
---@param ... any the arguments
---@return lk.HiddenArgument[]?
local function hidden_arguments(module, ...)
  local found = {}
  for key, value in next, module do
    if type(key) == "string" and type(value) == "function" then
      for place = 1, debug.getinfo(value, "u").nups do
        local name, kept = debug.getupvalue(value, place)
        found[#found + 1] = was_given(kept, ...) and { field = key, name = name, value = kept } or nil
      end
    elseif type(key) == "string" and key:sub(1, 1) == "_" and was_given(value, ...) then
      found[#found + 1] = { field = key, name = key:sub(2), value = value }
    end
  end
  return found[1] and found
end

---@param module lk.Module
---@param ... any the constructor's arguments
function constructed.note(module, ...)
  records[module], hidden[module] = copy_scalars(module, 1), hidden_arguments(module, ...)
end

--- A copy counts as constructed in the way that its original was.
---@param copy table
---@param original table
function constructed.inherit(copy, original)
  records[copy], hidden[copy] = records[original], hidden[original]
end

---@alias lk.HiddenArgument { field: string, name: string, value: number|string }

---@param module lk.Module
---@return lk.HiddenArgument[]
function constructed.arguments(module)
  return hidden[module] or {}
end

--- Returns the recorded numbers, strings, booleans and names of functions, in tables as the module had them.
---@param module lk.Module
---@return table
function constructed.fields(module)
  return records[module] or {}
end

return constructed
