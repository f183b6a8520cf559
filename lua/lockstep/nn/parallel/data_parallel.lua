local Module = require("lockstep.nn.module")
local apply = require("lockstep.nn.parallel.apply")
local check = require("lockstep.check")
local core = require("lockstep.core")
local devices = require("lockstep.nn.parallel.devices")
local errors = require("lockstep.errors")
local registry = require("lockstep.nn.registry")
local replicate = require("lockstep.nn.parallel.replicate")
local scatter_gather = require("lockstep.nn.parallel.scatter_gather")

--- One process on several devices: a forward cuts the batch, runs a fresh replica on each part, and joins the results.
---@usage nn.DataParallel(module, { devices or device_ids, output_device, dim = 1 })
---@class lk.DataParallel: lk.Module
---@overload fun(...: any): any
local DataParallel = Module:extend("DataParallel")
DataParallel.wrapped_field = "module"

local module_kind = check.kind("a module", registry.is_module)

local OPTIONS = {
  devices = devices.list_kind,
  device_ids = devices.list_kind,
  output_device = devices.kind,
  dim = check.integer,
}

---@return string[]
local function every_gpu()
  local names = {}
  for i = 1, (core.device_count("cuda")) do
    names[i] = "cuda:" .. i - 1
  end
  return names
end

---@param module lk.Module
---@param options? { devices?: (string|integer)[], output_device?: string|integer, dim?: integer }
function DataParallel:init(module, options)
  self.module = check.argument("DataParallel", "its first argument", module, module_kind)
  local given = check.options("DataParallel", options, OPTIONS)
  if given.devices and given.device_ids then
    errors.raise("DataParallel", "device_ids is another name for devices; give only one")
  end
  local list = given.devices or given.device_ids
  self.devices = list and devices.resolve_all("DataParallel", list) or every_gpu()
  self.output_device = given.output_device and devices.resolve("DataParallel", given.output_device) or self.devices[1]
  self.dim = given.dim or 1
  if #self.devices == 1 then
    module:to(self.devices[1])
  end
end

--- Requires the module to be on the first device. Otherwise the first replica would update copies of the buffers, and
--- running statistics would be lost.
---@param module lk.Module
---@param device string
local function check_home(module, device)
  for _, entry in ipairs(registry.entries(module)) do
    if entry.kind ~= "module" and entry.value.device ~= device then
      errors.raise("DataParallel", "the module must be on the first device, %s, but %s is on %s; call :to(%q)",
        device, entry.name, entry.value.device, device)
    end
  end
end

--- Copies back each buffer that the first replica has replaced, so that it lasts as an in-place change does.
---@param replica lk.Module
local function keep_buffers(replica)
  for _, part in ipairs(replica:modules()) do
    local original = registry.original(part)
    for key in next, registry.buffer_keys(original) do
      rawset(original, key, rawget(part, key))
    end
  end
end

function DataParallel:forward(...)
  if #self.devices == 0 then
    return self.module(...)
  end
  check_home(self.module, self.devices[1])
  local used = select("#", ...) > 0 and self.devices or { self.devices[1] }
  local inputs = scatter_gather.scatter(table.pack(...), used, self.dim)
  if #self.devices == 1 then
    return self.module(table.unpack(inputs[1], 1, inputs[1].n))
  end
  local outputs, replicas = {}, replicate(self.module, table.move(used, 1, #inputs, 1, {}))
  for i, replica in ipairs(replicas) do
    outputs[i] = apply.call(replica, inputs[i], i, used[i])
  end
  keep_buffers(replicas[1])
  local results = scatter_gather.gather(outputs, self.output_device, self.dim)
  return table.unpack(results, 1, results.n)
end

---@return string
function DataParallel:extra_repr()
  return table.concat(self.devices, ", ")
end

return DataParallel
