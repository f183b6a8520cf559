--- Defines the modules that only hold others, which a model calls itself.
local Module = require("lockstep.nn.module")
local check = require("lockstep.check")
local errors = require("lockstep.errors")
local ordered_pairs = require("lockstep.pairs")
local registry = require("lockstep.nn.registry")

local module_kind = check.kind("a module, such as nn.ReLU()", registry.is_module)

--- An array of modules: `list[1]` is the first and `list[-1]` the last, and `#`, `ipairs` and `pairs` work.
---@class lk.ModuleList: lk.Module
---@overload fun(modules?: lk.Module[]): any
local ModuleList = Module:extend("ModuleList")
ModuleList.__index = require("lockstep.nn.index_array")
ModuleList.__pairs = ipairs

local modules_kind = check.kind("a list of modules, such as { nn.ReLU() }", function(value)
  return check.list.accepts(value) or registry.is_module(value) and value.append ~= nil
end)

---@param modules? lk.Module[]
function ModuleList:init(modules, ...)
  self:extend(check.argument("ModuleList", "its argument", modules or {}, modules_kind))
  if select("#", ...) > 0 then
    errors.raise("ModuleList", "takes one list of modules, got %d arguments", 1 + select("#", ...))
  end
end

--- Adds a module at a position, counted from 1. Returns the ModuleList.
---@param position integer from 1 to one past the end
---@param module lk.Module
---@return lk.ModuleList
function ModuleList:insert(position, module)
  local last = #self + 1
  check.argument("insert", "the position", position, check.range(("from 1 to %d"):format(last), 1, last, true))
  table.insert(self, position, check.argument("ModuleList", ("entry %d"):format(position), module, module_kind))
  return self
end

--- Adds a module at the end. Returns the ModuleList.
---@param module lk.Module
---@return lk.ModuleList
function ModuleList:append(module)
  return self:insert(#self + 1, module)
end

--- Appends each of a list. On the class itself it makes a subclass, as on any other.
---@param modules lk.Module[]|string
---@return any
function ModuleList:extend(modules)
  if not registry.is_module(self) then
    return Module.extend(self, modules --[[@as string]])
  end
  for i = 1, #check.argument("extend", "its argument", modules, modules_kind) do
    self:append(modules[i])
  end
  return self
end

function ModuleList:forward()
  errors.raise(self.class_name, "a list cannot be called; call its modules in a loop, or use nn.Sequential")
end

--- Modules by name, in order of assignment. Those given in one table are sorted.
---@class lk.ModuleDict: lk.Module
---@overload fun(modules?: table<string, lk.Module>): any
local ModuleDict = Module:extend("ModuleDict")

---@param modules? table<string, lk.Module>
function ModuleDict:init(modules)
  self:update(modules or {})
end

--- Adds the modules of a table, in order of name.
---@param modules table<string, lk.Module>
function ModuleDict:update(modules)
  for name, module in ordered_pairs(check.argument("ModuleDict", "its argument", modules, check.table)) do
    check.argument("ModuleDict", "a name", name, check.string)
    if self[name] ~= nil and not registry.is_module(rawget(self, name)) then
      errors.raise("ModuleDict", "the name '%s' would hide a field or method of the module", name)
    end
    self[name] = check.argument("ModuleDict", name, module, module_kind)
  end
end

--- An array of the ModuleDict's names, in order.
---@return string[]
function ModuleDict:keys()
  local names = {}
  for _, entry in ipairs(registry.entries(self, true)) do
    names[#names + 1] = entry.kind == "module" and entry.holder == self and entry.key or nil
  end
  return names
end

--- Iterates over names and modules, as `pairs` does too.
---@return fun(): string?, lk.Module?
function ModuleDict:items()
  local names, position = self:keys(), 0
  return function()
    position = position + 1
    return names[position], rawget(self, names[position])
  end
end

ModuleDict.__pairs = ModuleDict.items

--- An array of its modules, in order.
---@return lk.Module[]
function ModuleDict:values()
  local modules = {}
  for _, module in self:items() do
    modules[#modules + 1] = module
  end
  return modules
end

function ModuleDict:__len()
  return #self:keys()
end

return { ModuleList = ModuleList, ModuleDict = ModuleDict }
