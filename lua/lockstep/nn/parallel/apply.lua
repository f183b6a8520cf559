--- Calls the replicas. They take turns on the one Lua thread, but their GPUs still overlap, since a call only queues
--- work.
local check = require("lockstep.check")
local core = require("lockstep.core")
local defer = require("lockstep.defer")
local devices = require("lockstep.nn.parallel.devices")
local errors = require("lockstep.errors")
local registry = require("lockstep.nn.registry")

--- Returns the name of an upvalue through which a function reaches one of `wanted`, directly or through other
--- functions.
---@param fn any
---@param wanted table<any, true>
---@param seen table<function, true>
---@return string?
local function captured(fn, wanted, seen)
  if type(fn) ~= "function" or seen[fn] then
    return nil
  end
  seen[fn] = true
  for index = 1, debug.getinfo(fn, "u").nups do
    local name, value = debug.getupvalue(fn, index)
    local found = wanted[value] and name or captured(value, wanted, seen)
    if found then
      return found
    end
  end
  return nil
end

--- Explains why a replica may have used a tensor on another device. Closures are searched only after such an error,
--- because one that merely refers to the original does no harm.
---@param replica lk.Module
---@return string
local function explain_stray_tensor(replica)
  local original = registry.original(replica)
  local wanted, seen = { [original] = true }, {}
  for _, entry in ipairs(registry.entries(original)) do
    wanted[entry.value] = true
  end
  for _, module in ipairs(original:modules()) do
    local variable = captured(module.forward, wanted, seen)
    for _, field in next, module do
      variable = variable or captured(field, wanted, seen)
    end
    if variable then
      return ("a function of %s reaches the original module through the variable '%s'; a replica must reach its "
        .. "weights through self, not through a closure"):format(module.class_name, variable)
    end
  end
  return "a replica has only the parameters and buffers that it reaches through self, not through a closure"
end

---@param module any
---@param arguments table
---@return string?
local function device_of(module, arguments)
  for _, entry in ipairs(registry.is_module(module) and registry.entries(module) or {}) do
    if entry.kind ~= "module" then
      return entry.value.device
    end
  end
  return core.is_tensor(arguments[1]) and arguments[1].device or nil
end

---@param failure string
---@param module any
---@param index integer
---@param device string?
---@return string
local function explain(failure, module, index, device)
  local message = ("%s (in replica %d%s)"):format(failure, index - 1, device and " on " .. device or "")
  local is_stray = failure:find("on different devices", 1, true) and registry.original(module) ~= module
  return is_stray and message .. "; " .. explain_stray_tensor(module) or message
end

--- Until the guard closes, using the gradient of one of a replica's weights is an error.
---@param module any
---@return table guard
local function withhold_gradients(module)
  local weights = registry.original(module) ~= module and registry.list(module, "parameter") or {}
  local function mark(running)
    for _, weight in ipairs(weights) do
      core.mark_running_replica(weight, running)
    end
  end
  return defer(function()
    mark(false)
  end, function()
    mark(true)
  end)
end

--- Calls one replica, and packs its results.
---@param module any
---@param arguments table
---@param index integer
---@param device string?
---@return { n: integer, [integer]: any }
local function call(module, arguments, index, device)
  local _ <close> = withhold_gradients(module)
  local results = table.pack(xpcall(module, function(failure)
    local message = type(failure) == "string"
      and explain(failure, module, index, device or device_of(module, arguments)) or failure
    errors.note_traceback(message)
    return message
  end, table.unpack(arguments, 1, arguments.n or #arguments)))
  if not results[1] then
    error(results[2], 0)
  end
  return table.pack(table.unpack(results, 2, results.n))
end

--- Calls each module on its input: a list of arguments, or else the only one. Several results come back as a list.
---@param modules (lk.Module|function)[]
---@param inputs any[]
---@param options? { devices?: (string|integer)[] } names them in errors
---@return any[] outputs
local function parallel_apply(modules, inputs, options)
  check.argument("parallel_apply", "the modules", modules, check.list)
  if #check.argument("parallel_apply", "the inputs", inputs, check.list) ~= #modules then
    errors.raise("parallel_apply", "got %d modules but %d inputs; replicate to as many devices as scatter gave parts",
      #modules, #inputs)
  end
  local given = check.options("parallel_apply", options, { devices = devices.list_kind }).devices
  local names, outputs = given and devices.resolve_all("parallel_apply", given) or {}, {}
  for i, module in ipairs(modules) do
    local input = inputs[i]
    local is_list = check.list.accepts(input) or type(input) == "table" and math.type(input.n) == "integer"
    local results = call(module, is_list and input or { input }, i, names[i])
    outputs[i] = results.n > 1 and results or results[1]
  end
  return outputs
end

return { call = call, parallel_apply = parallel_apply }
