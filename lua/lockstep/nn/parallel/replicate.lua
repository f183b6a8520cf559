--- Makes the replicas of a module, one for each device.
local check = require("lockstep.check")
local core = require("lockstep.core")
local devices = require("lockstep.nn.parallel.devices")
local registry = require("lockstep.nn.registry")

local module_kind = check.kind("a module", registry.is_module)

--- Finds what a module reaches through its fields and plain tables.
---@class lk.Reach
---@field owners table<any, table[]> for each table and tensor, the tables that refer to it
---@field modules lk.Module[]

---@param reach lk.Reach
---@param value any
---@param owner table?
local function explore(reach, value, owner)
  local is_module = registry.is_module(value)
  if not (is_module or core.is_tensor(value) or type(value) == "table" and getmetatable(value) == nil) then
    return
  end
  local is_new = not reach.owners[value]
  reach.owners[value] = reach.owners[value] or {}
  table.insert(reach.owners[value], owner)
  if is_new and type(value) == "table" then
    reach.modules[#reach.modules + 1] = is_module and value or nil
    for key, item in next, value do
      explore(reach, key, value)
      explore(reach, item, value)
    end
  end
end

--- Returns the modules, and the plain tables that lead to a module or to one of `entries`. Replicas share all others.
---@param module lk.Module
---@param entries lk.Entry[]
---@return table<table, true>
local function tables_to_copy(module, entries)
  local reach, chosen = { owners = {}, modules = {} }, {}
  explore(reach, module, module)
  local function choose_owners(value)
    for _, owner in ipairs(reach.owners[value]) do
      if not chosen[owner] then
        chosen[owner] = true
        choose_owners(owner)
      end
    end
  end
  for _, found in ipairs(reach.modules) do
    chosen[found] = true
    choose_owners(found)
  end
  for _, entry in ipairs(entries) do
    choose_owners(entry.value)
  end
  return chosen
end

---@param entry lk.Entry
---@param device string
---@param is_first boolean
---@return lk.Tensor
local function tensor_for(entry, device, is_first)
  local tensor = entry.value
  local at_home = tensor.device == device
  if entry.kind == "parameter" then
    return registry.stand_in(at_home and tensor:view(tensor.shape) or tensor:to(device))
  end
  -- Only the first replica's changes to buffers reach the original.
  return at_home and not is_first and tensor:clone() or tensor:to(device)
end

--- A copy of the module on each device, whose gradients flow back to the original.
---@usage nn.parallel.replicate(module, devices)
---@param module lk.Module
---@param list (string|integer)[]
---@return lk.Module[] replicas one for each device
return function(module, list)
  local entries = registry.entries(check.argument("replicate", "its first argument", module, module_kind))
  local tables, replicas = tables_to_copy(module, entries), {}
  for i, device in ipairs(devices.resolve_all("replicate", list)) do
    local copies = {}
    for _, entry in ipairs(entries) do
      if entry.kind ~= "module" and not entry.repeated then
        copies[entry.value] = tensor_for(entry, device, i == 1)
      end
    end
    for original in next, tables do
      copies[original] = registry.is_module(original) and registry.empty_replica(original) or {}
    end
    for original in next, tables do
      for key, value in next, original do
        rawset(copies[original], copies[key] or key, copies[value] or value)
      end
    end
    replicas[i] = copies[module]
  end
  return replicas
end
