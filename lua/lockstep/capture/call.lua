--- This module makes one capture of a function, and the warm-up call that comes before it.
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local new_replay_hooks = require("lockstep.capture.replay_hooks")
local ops = require("lockstep.ops")
local snapshot = require("lockstep.nn.snapshot")
local guards = require("lockstep.capture.guards")
local values = require("lockstep.capture.values")

--- These three values are core's lk_fit.
local captured_call = { OUTDATED = 0, UNFIT = 1, FITS = 2 }

---@class lk.WarmUp
---@field key string
---@field guards lk.Guards
---@field device string? nil if the function used no GPU

---@class lk.CapturedCall
---@field key string
---@field last_use integer
---@field package guards lk.Guards
---@field package replay_hooks lk.ReplayHooks
---@field package graph lk.Graph
---@field package buffers lk.Tensor[]
---@field package written table<integer, true> the buffers that the function changes in place
---@field package results lk.Packed
local Call = {}
Call.__index = Call

---@param fn function|table
---@param arguments lk.CallArguments
---@return lk.Guards
---@return table closer until it closes, every module that is called is added
local function watch(fn, arguments)
  local watched = guards.of(fn)
  for _, object in ipairs(arguments.objects) do
    watched:add(object, "an argument")
  end
  return watched, snapshot.listen(function(module)
    watched:add(module, module.class_name)
  end)
end

--- A warm-up is an ordinary call. It does all that happens only once, and shows where the function works.
---@param party lk.Party
---@param fn function|table
---@param arguments lk.CallArguments
---@return lk.WarmUp
---@return lk.Packed results
function captured_call.warm_up(party, fn, arguments)
  local watched, closer = watch(fn, arguments)
  local _ <close>, results = closer, nil
  local device, another = party:warm_up(function()
    results = table.pack(fn(table.unpack(arguments.list, 1, arguments.list.n)))
  end)
  if another then
    errors.raise("capture", "a captured function must keep to one GPU, but this used %s and %s", device, another)
  end
  watched:settle()
  return { key = arguments.key, guards = watched, device = device }, results --[[@as lk.Packed]]
end

--- math.random's state follows the tensors' generator's.
---@return string
local function lua_random_state()
  return core.random_state(math.random):sub(#core.random_state(nil) + 1)
end

--- Runs inside the capture.
---@param self lk.CapturedCall
---@param fn function|table
---@param list lk.Packed
---@return lk.Change[] left_out
local function run(self, fn, list)
  local random_state = lua_random_state()
  do
    local _ <close> = self.replay_hooks:open()
    self.results = values.keep_results(table.pack(fn(table.unpack(list, 1, list.n))))
  end
  if lua_random_state() ~= random_state then
    errors.raise("capture", "a captured function cannot use math.random, since a replay runs no Lua; use lk.rand")
  end
  local left_out = self.guards:settle()
  for _, change in ipairs(left_out) do
    if core.is_tensor(change.old) and core.capture_has_used(change.old) then
      errors.raise("capture", "a captured function cannot replace %s, which it also reads, since every replay would "
        .. "read the old tensor; change that in place, as with copy_ or add_", change.name)
    end
  end
  return left_out
end

---@param inputs lk.Tensor[]
---@package
function Call:copy_in(inputs)
  for i, buffer in ipairs(self.buffers) do
    buffer:copy_(inputs[i])
  end
end

---@param inputs lk.Tensor[]
---@return any ...
function Call:finish(inputs)
  for i in next, self.written do
    inputs[i]:copy_(self.buffers[i])
  end
  return values.fresh_results(self.results)
end

--- Captures a call and launches it. It still has to be finished.
---@param party lk.Party
---@param fn function|table
---@param arguments lk.CallArguments
---@param device string
---@return lk.CapturedCall
---@return lk.Change[] left_out what the function assigned, and its replays will not
---@return string? obstacle why it cannot be replayed
function captured_call.capture(party, fn, arguments, device)
  local self = setmetatable({ key = arguments.key, buffers = {}, written = {} }, Call)
  self.replay_hooks = new_replay_hooks()
  local inputs, versions, left_out = arguments.inputs, {}, {}
  for i, input in ipairs(inputs) do
    self.buffers[i] = ops.empty(input.shape, { dtype = input.dtype, device = device })
      :contiguous({ memory_format = core.memory_format(input) }):copy_(input)
    versions[i] = core.version(self.buffers[i])
  end
  collectgarbage() -- a dead handle to a gradient would count as the script keeping it
  local watched, closer = watch(fn, arguments)
  local _ <close>, list = closer, values.with_buffers(arguments, self.buffers)
  self.guards = watched
  local graph, obstacle = party:capture(device, function()
    left_out = run(self, fn, list)
  end)
  self.graph = graph --[[@as lk.Graph]]
  for i, buffer in ipairs(self.buffers) do
    if core.is_freed(buffer) then
      errors.raise("capture", "a captured function cannot free a tensor argument; free it after the call")
    end
    self.written[i] = core.version(buffer) ~= versions[i] or nil
    if self.written[i] and inputs[i].device ~= device then
      errors.raise("capture", "a captured function cannot change in place what came from an argument on %s; move "
        .. "that to %s before the call", inputs[i].device, device)
    end
  end
  return self, left_out, obstacle
end

--- A mode that has changed may change back, so the capture is worth keeping.
---@param key string
---@return integer fit
---@return string? obstacle
function Call:fit(key)
  if key ~= self.key then
    return captured_call.UNFIT
  end
  local changes = self.guards:changes()
  for _, change in ipairs(changes) do
    if type(change.old) ~= "boolean" then
      return captured_call.OUTDATED, change.name .. " had changed"
    end
  end
  local fit = self.graph:fit()
  if fit ~= captured_call.FITS then
    return fit, "its parameters or their gradients were not as they had been"
  end
  local obstacle = changes[1] and changes[1].name .. " had changed" or self.replay_hooks:obstacle()
  return obstacle and captured_call.UNFIT or fit, obstacle
end

---@param inputs lk.Tensor[]
---@return any ...
function Call:replay(inputs)
  self:copy_in(inputs)
  self.graph:replay()
  self.guards:repeat_assignments()
  self.replay_hooks:finish_replay()
  return self:finish(inputs)
end

--- Gives the graph's memory back now, since the collector cannot see how much that is.
function Call:free()
  if self.graph then
    self.graph:free()
  end
end

return captured_call
