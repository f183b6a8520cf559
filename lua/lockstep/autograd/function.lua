--- Implements lk.autograd.Function, an op whose forward and backward are written in Lua.
local check = require("lockstep.check")
local core = require("lockstep.core")
local defer = require("lockstep.defer")
local errors = require("lockstep.errors")
local scope = require("lockstep.scope")

--- A context holds what forward leaves for backward. The function may add fields of its own.
---@class lk.Context
---@field needs_input_grad boolean[]
---@field package _name string
---@field package _saved? { n: integer, [integer]: lk.Tensor }
---@field package _versions integer[]
---@field package _spent? boolean
---@field package _given? table<integer, lk.Tensor> during forward, the very tensors that were saved
---@field package _places? table<integer, integer> n if a saved tensor is argument n, and -n if it is result n
---@field package _connected? table<integer, lk.Tensor> under create_graph, what was saved, with its history
---@field [string] any
local Context = { __name = "lockstep.Context" }
Context.__index = Context

--- Keeps tensors for backward, which refuses them if they have changed meanwhile.
---@usage ctx:save_for_backward(tensor, ...)
---@param ... lk.Tensor?
function Context:save_for_backward(...)
  self._saved, self._versions, self._given = table.pack(...), {}, self._given and { ... }
  for i = 1, self._saved.n do
    local tensor = self._saved[i]
    if tensor ~= nil then
      self._versions[i] = core.version(tensor)
      self._saved[i] = core.save_tensor(tensor):requires_grad_(tensor.requires_grad)
    end
  end
end

--- What save_for_backward was given.
---@return lk.Tensor ...
function Context:saved_tensors()
  if self._spent then
    errors.raise("backward", "the graph was already freed at function %s by an earlier backward; to go through it "
      .. "a second time, give the first { retain_graph = true }", self._name)
  end
  local saved = self._saved or { n = 0 }
  for i = 1, saved.n do
    if saved[i] and core.version(saved[i]) ~= self._versions[i] then
      errors.raise("backward", "tensor %d that function %s saved for backward was modified in place afterwards; "
        .. "change a clone instead", i, self._name)
    end
  end
  return table.unpack(self._connected or saved, 1, saved.n)
end

--- Notes which argument or result each saved tensor is. An argument comes first, since a result may be one.
---@param ctx lk.Context
---@param arguments { n: integer, [integer]: any }
---@param outputs { n: integer, [integer]: any }
local function find_places(ctx, arguments, outputs)
  ctx._places = {}
  for i, tensor in next, ctx._given do
    for n = 1, outputs.n do
      ctx._places[i] = rawequal(outputs[n], tensor) and -n or ctx._places[i]
    end
    for n = 1, arguments.n do
      ctx._places[i] = rawequal(arguments[n], tensor) and n or ctx._places[i]
    end
  end
  ctx._given = nil
end

--- Gives the saved tensors their history, until the guard closes.
---@param ctx lk.Context
---@param connect fun(saved: lk.Tensor, place: integer): lk.Tensor
local function connect_saved(ctx, connect)
  local connected, outer = {}, ctx._connected
  for i = 1, ctx._saved and ctx._saved.n or 0 do
    local saved, place = ctx._saved[i], ctx._places[i]
    if saved and not place and saved:is_floating_point() then
      errors.raise("backward", "tensor %d that function %s saved is neither an argument nor a result, so create_graph "
        .. "cannot follow it; compute it again in backward, or return it too", i, ctx._name)
    end
    connected[i] = saved and place and connect(saved, place) or saved
  end
  ctx._connected = connected
  return defer(function()
    ctx._connected = outer
  end)
end

---@class lk.FunctionDefinition
---@field differentiable_backward? boolean promises that backward uses only ops on its gradients and saved tensors
---@field name? string
---@field forward fun(ctx: lk.Context, ...: any): any
---@field backward fun(ctx: lk.Context, ...: lk.Tensor): any returns one value for each argument of forward
--- `false` promises that backward calls no collective, and a group that it calls them only there. Either lets DDP's
--- buckets start sooner.
---@field communicates? boolean|lk.Group

---@param name string
---@param grads { n: integer, [integer]: any }
---@param is_tensor boolean[] for each argument of forward
local function check_gradients(name, grads, is_tensor)
  local miscounted = grads.n < #is_tensor
  for i = #is_tensor + 1, grads.n do
    miscounted = miscounted or grads[i] ~= nil
  end
  if miscounted then
    errors.raise("backward", "function %s returned an incorrect number of gradients (expected %d, got %d)",
      name, #is_tensor, grads.n)
  end
  for i, tensor in ipairs(is_tensor) do
    if grads[i] ~= nil and not (tensor and core.is_tensor(grads[i])) then
      errors.raise("backward", "function %s returned %s as the gradient of argument %d, which needs %s",
        name, errors.describe(grads[i]), i, tensor and "a tensor or nil" or "nil, since it is no tensor")
    end
  end
end

--- Makes the node's backward. This is a separate function so that the closure captures none of forward's tensors.
---@param definition lk.FunctionDefinition
---@param ctx lk.Context
---@param is_tensor boolean[]
local function backward_of(definition, ctx, is_tensor)
  return function(grad_outputs, last_use, connect)
    local _ <close> = connect and connect_saved(ctx, connect)
    local count = #grad_outputs
    for i = 1, count do
      grad_outputs[i] = grad_outputs[i] or nil
    end
    local in_backward = connect and scope.in_graph_backward or scope.in_backward
    local grads = table.pack(in_backward(definition.backward, ctx, table.unpack(grad_outputs, 1, count)))
    check_gradients(ctx._name, grads, is_tensor)
    if last_use and ctx._saved then
      ctx._saved, ctx._spent = nil, true
    end
    return grads
  end
end

---@param definition lk.FunctionDefinition
local function apply(definition, ...)
  local arguments, is_tensor, versions = table.pack(...), {}, {}
  local name = definition.name or "Function"
  local ctx = setmetatable({ _name = name, needs_input_grad = {} }, Context)
  for i = 1, arguments.n do
    is_tensor[i] = core.is_tensor(arguments[i])
    ctx.needs_input_grad[i] = is_tensor[i] and arguments[i].requires_grad
    versions[i] = is_tensor[i] and core.version(arguments[i])
  end
  ctx._given = definition.differentiable_backward and {} or nil
  local outputs = table.pack(scope.no_grad(definition.forward, ctx, ...))
  if ctx._given then
    find_places(ctx, arguments, outputs)
  end
  local backward = backward_of(definition, ctx, is_tensor)
  local recorded = core.record_function(name, definition.communicates ~= false, backward, arguments, outputs, versions,
    definition.differentiable_backward)
  local group = definition.communicates
  for i = 1, outputs.n do
    if recorded[i] and type(group) == "userdata" then
      core.declare_group(recorded[i], group --[[@as lk.Group]])
    end
    outputs[i] = recorded[i] or outputs[i]
  end
  return table.unpack(outputs, 1, outputs.n)
end

local FIELDS = {
  name = check.string,
  forward = check.func,
  backward = check.func,
  differentiable_backward = check.boolean,
  communicates = check.kind("a boolean, or a group from dist.new_group", function(value)
    return type(value) == "boolean" or getmetatable(value) == "lockstep.Group"
  end),
}
local Function = { __name = "lockstep.Function", __call = core.entry(apply) }
errors.export(Context)

--- An op with a gradient of your own. forward(ctx, ...) may call ctx:save_for_backward(...), and
--- backward(ctx, grad...) returns one value for each argument, tensor or not.
---@usage lk.autograd.Function({ name, forward, backward, communicates, differentiable_backward })
---@param definition lk.FunctionDefinition
---@return fun(...: any): any
return function(definition)
  check.options("Function", check.argument("Function", "the definition", definition, check.table), FIELDS)
  local made = {
    name = definition.name,
    forward = check.argument("Function", "forward", definition.forward, check.func),
    backward = check.argument("Function", "backward", definition.backward, check.func),
    communicates = definition.communicates,
    differentiable_backward = definition.differentiable_backward,
  }
  made.apply = core.entry(function(...)
    return apply(made, ...)
  end)
  return setmetatable(made, Function) --[[@as function]]
end
