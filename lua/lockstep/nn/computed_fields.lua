--- Gives a module fields that are computed each time that they are read, so that none is ever stale, and a forward
--- assigns nothing. The module gets a class of its own for that. Such a class never changes, since copies share it.
local Module = require("lockstep.nn.module")
local errors = require("lockstep.errors")

local computed_fields = {}

---@class lk.ComputedField
---@field kind string the function that set it up
---@field compute fun(module: lk.Module): lk.Tensor
---@field dismantle fun(module: lk.Module) removes what it is computed from

---@type table<table, table<string, lk.ComputedField>>
local fields_of_class = setmetatable({}, { __mode = "k" })

---@param base any
---@param fields table<string, lk.ComputedField>
---@return table
local function class_with(base, fields)
  local class = Module.extend(base, base.class_name)
  local inherited, assign = class.__index, class.__newindex
  fields_of_class[class] = fields

  function class.__index(module, key)
    if fields[key] then
      return fields[key].compute(module)
    elseif type(inherited) == "function" then
      return inherited(module, key)
    end
    return class[key]
  end

  function class.__newindex(module, key, value)
    if fields[key] then
      errors.raise(fields[key].kind, "%s is computed from other parameters, so it cannot be assigned; change those, or "
        .. "call nn.utils.remove_%s first", key, fields[key].kind)
    end
    assign(module, key, value)
  end

  return class
end

---@param module lk.Module
---@param name string
---@return lk.ComputedField?
function computed_fields.get(module, name)
  return (fields_of_class[getmetatable(module)] or {})[name]
end

--- Makes a field a computed one or, with nil, an ordinary one that is empty.
---@param module lk.Module
---@param name string
---@param field lk.ComputedField?
function computed_fields.set(module, name, field)
  local class, fields = getmetatable(module), {}
  for key, value in next, fields_of_class[class] or {} do
    fields[key] = value
  end
  fields[name] = field
  local base = fields_of_class[class] and class.super or class
  rawset(module, name, nil)
  setmetatable(module, next(fields) and class_with(base, fields) or base)
end

return computed_fields
