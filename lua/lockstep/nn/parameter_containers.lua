--- Defines the modules that only hold parameters. A tensor that is put in one with a method becomes a parameter.
local Module = require("lockstep.nn.module")
local check = require("lockstep.check")
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local ordered_pairs = require("lockstep.pairs")
local registry = require("lockstep.nn.registry")

---@param value any
---@return any
local function as_parameter(value)
  return core.is_tensor(value) and not registry.is_parameter(value) and registry.parameter(value) or value
end

--- A plain tensor in a new entry would never be trained, so it becomes a parameter, as in PyTorch.
---@param self lk.Module
---@param key any
---@param value any
local function assign(self, key, value)
  Module.__newindex(self, key, as_parameter(value))
end

---@param self lk.Module
local function refuse_call(self)
  errors.raise(self.class_name, "it only holds parameters, so it cannot be called")
end

--- An array of parameters: `list[1]` is the first and `list[-1]` the last, and `#`, `ipairs` and `pairs` work.
---@class lk.ParameterList: lk.Module
---@overload fun(tensors?: lk.Tensor[]): any
local ParameterList = Module:extend("ParameterList")
ParameterList.__index, ParameterList.__newindex = require("lockstep.nn.index_array"), assign
ParameterList.__pairs, ParameterList.forward = ipairs, refuse_call

local tensors_kind = check.kind("a list of tensors", function(value)
  return check.list.accepts(value) or registry.is_module(value) and value.append == ParameterList.append
end)

---@param tensors? lk.Tensor[]
function ParameterList:init(tensors, ...)
  check.nothing("ParameterList", ...)
  self:extend(check.argument("ParameterList", "its argument", tensors or {}, tensors_kind))
end

--- Adds a parameter at the end. Returns the ParameterList.
---@param tensor lk.Tensor
---@return lk.ParameterList
function ParameterList:append(tensor)
  self[#self + 1] = check.argument("ParameterList", ("entry %d"):format(#self + 1), tensor, check.tensor)
  return self
end

--- Appends each of a list. On the class itself it makes a subclass, as on any other.
---@param tensors lk.Tensor[]|string
---@return any
function ParameterList:extend(tensors)
  if not registry.is_module(self) then
    return Module.extend(self, tensors --[[@as string]])
  end
  for i = 1, #check.argument("extend", "its argument", tensors, tensors_kind) do
    self:append(tensors[i])
  end
  return self
end

--- Parameters by name, with the methods of a ModuleDict. A plain tensor becomes one, with requires_grad set.
---@class lk.ParameterDict: lk.Module
---@overload fun(tensors?: table<string, lk.Tensor>): any
local ParameterDict = Module:extend("ParameterDict")
ParameterDict.__newindex, ParameterDict.forward = assign, refuse_call

local ModuleDict = require("lockstep.nn.containers").ModuleDict
ParameterDict.items, ParameterDict.values = ModuleDict.items, ModuleDict.values
ParameterDict.__pairs, ParameterDict.__len = ModuleDict.__pairs, ModuleDict.__len

---@param tensors? table<string, lk.Tensor>
function ParameterDict:init(tensors, ...)
  check.nothing("ParameterDict", ...)
  self:update(tensors or {})
end

---@param tensors table<string, lk.Tensor>
function ParameterDict:update(tensors)
  for name, tensor in ordered_pairs(check.argument("ParameterDict", "its argument", tensors, check.table)) do
    check.argument("ParameterDict", "a name", name, check.string)
    if self[name] ~= nil and not core.is_tensor(rawget(self, name)) then
      errors.raise("ParameterDict", "the name '%s' would hide a field or method of the module", name)
    end
    self[name] = as_parameter(check.argument("ParameterDict", name, tensor, check.tensor))
  end
end

---@return string[]
function ParameterDict:keys()
  local names = {}
  for _, entry in ipairs(registry.entries(self, true)) do
    names[#names + 1] = entry.kind == "parameter" and entry.holder == self and entry.key or nil
  end
  return names
end

---@class lk.Layers
local layers = {}
layers.ParameterList, layers.ParameterDict = ParameterList, ParameterDict

return layers
