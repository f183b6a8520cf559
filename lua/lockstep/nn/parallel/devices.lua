--- Checks the lists of devices that DataParallel and its steps take.
local check = require("lockstep.check")
local ops = require("lockstep.ops")

local devices = {}

devices.kind = check.kind("a device, such as \"cpu:1\", or the number of a GPU", function(value)
  return type(value) == "string" or check.count.accepts(value)
end)

devices.list_kind = check.kind("a list of devices, such as { \"cuda:0\", \"cuda:1\" }", function(value)
  return check.list.accepts(value) and #value > 0
end)

--- Returns the name that tensors on the device report, such as "cpu" for "cpu:0".
---@param caller string
---@param device string|integer
---@return string
function devices.resolve(caller, device)
  local name = type(check.argument(caller, "a device", device, devices.kind)) == "number" and ("cuda:%d"):format(device)
  return ops.empty({ 0 }, { device = name or device --[[@as string]] }).device
end

---@param caller string
---@param list (string|integer)[]
---@return string[]
function devices.resolve_all(caller, list)
  local names = {}
  for i, device in ipairs(check.argument(caller, "devices", list, devices.list_kind)) do
    names[i] = devices.resolve(caller, device)
  end
  return names
end

return devices
