--- This module makes one capture of a function, and the warm-up call that comes before it.
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local new_replay_hooks = require("lockstep.capture.replay_hooks")
local ops = require("lockstep.ops")
local new_watcher = require("lockstep.capture.watcher")
local values = require("lockstep.capture.values")

--- These three values are core's lk_fit.
local captured_call = { OUTDATED = 0, UNFIT = 1, FITS = 2 }

---@class lk.WarmUp
---@field key string
---@field guards lk.Guards? nil if the call was not watched
---@field device string? nil if the function used no GPU

---@class lk.CapturedCall
---@field key string
---@field last_use integer
---@field guards lk.Guards
---@field package replay_hooks lk.ReplayHooks
---@field package graph lk.Graph
---@field package buffers lk.Tensor[]
---@field package written table<integer, true> the buffers that the function changes in place
---@field package assignments lk.Assignment[]
---@field package kept lk.Packed the results, and the new values that the function assigned to outer variables
local Call = {}
Call.__index = Call

--- A warm-up is an ordinary call. It does all that happens only once, and shows where the function works.
---@param party lk.Party
---@param fn function|table
---@param arguments lk.CallArguments
---@param history lk.NumberHistory? nil if the call is not to be watched
---@return lk.WarmUp
---@return lk.Packed results
function captured_call.warm_up(party, fn, arguments, history)
  local watcher, list, results = history and new_watcher(fn, arguments.objects, history) or nil, arguments.list, nil
  local device, another = party:warm_up(function()
    results = watcher and watcher:run(list) or table.pack(fn(table.unpack(list, 1, list.n)))
  end)
  if another then
    errors.raise("capture", "a captured function must keep to one GPU, but this used %s and %s", device, another)
  end
  if watcher then
    watcher.guards:settle_warm_up(watcher.counters)
  end
  return { key = arguments.key, guards = watcher and watcher.guards, device = device }, results --[[@as lk.Packed]]
end

--- math.random's state follows the tensors' generator's.
---@return string
local function lua_random_state()
  return core.random_state(math.random):sub(#core.random_state(nil) + 1)
end

--- Runs inside the capture.
---@param self lk.CapturedCall
---@param watcher lk.Watcher
---@param list lk.Packed
local function run(self, watcher, list)
  local random_state = lua_random_state()
  local results
  do
    local _ <close> = self.replay_hooks:open()
    results = watcher:run(list)
  end
  if lua_random_state() ~= random_state then
    errors.raise("capture", "a captured function cannot use math.random, since a replay runs no Lua; use lk.rand")
  end
  local made = {}
  self.assignments = self.guards:settle(watcher.names, watcher.counters)
  for i, assignment in ipairs(self.assignments) do
    made[i] = assignment.is_made and assignment.new or nil
  end
  self.kept = values.keep_results(table.pack(results, made))
  for _, assignment in ipairs(self.assignments) do
    if assignment.replaces_tensor and core.capture_has_used(assignment.old) then
      errors.raise("capture", "a captured function cannot replace %s, which it also reads, since every replay would "
        .. "read the old tensor; change that in place, as with copy_ or add_", assignment.name)
    end
  end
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
  local results, made = values.fresh_results(self.kept)
  for i, assignment in ipairs(self.assignments) do
    assignment.set(made[i] or assignment.new)
  end
  return table.unpack(results, 1, results.n)
end

--- Captures a call and launches it. It still has to be finished.
---@param party lk.Party
---@param fn function|table
---@param arguments lk.CallArguments
---@param device string
---@param history lk.NumberHistory
---@return lk.CapturedCall
---@return string? obstacle why it cannot be replayed
function captured_call.capture(party, fn, arguments, device, history)
  local self = setmetatable({ key = arguments.key, buffers = {}, written = {} }, Call)
  self.replay_hooks = new_replay_hooks()
  local inputs, versions = arguments.inputs, {}
  for i, input in ipairs(inputs) do
    self.buffers[i] = ops.empty(input.shape, { dtype = input.dtype, device = device })
      :contiguous({ memory_format = core.memory_format(input) }):copy_(input)
    versions[i] = core.version(self.buffers[i])
  end
  collectgarbage() -- a dead handle to a gradient would count as the script keeping it
  local watcher, list = new_watcher(fn, arguments.objects, history), values.with_buffers(arguments, self.buffers)
  self.guards = watcher.guards
  local graph, obstacle = party:capture(device, function()
    run(self, watcher, list)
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
  return self, obstacle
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
      return captured_call.OUTDATED, change.reason
    end
  end
  local fit = self.graph:fit()
  if fit ~= captured_call.FITS then
    return fit, "its parameters or their gradients were not as they had been"
  end
  local obstacle = changes[1] and changes[1].reason or self.replay_hooks:obstacle()
  return obstacle and captured_call.UNFIT or fit, obstacle
end

---@param inputs lk.Tensor[]
---@return any ...
function Call:replay(inputs)
  self:copy_in(inputs)
  self.graph:replay()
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
