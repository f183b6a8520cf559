local check = require("lockstep.check")
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local read_settings = require("lockstep.settings")
local scope = require("lockstep.scope")

---@class lk.autograd
local autograd = {
  Function = require("lockstep.autograd.function"),
  checkpoint = require("lockstep.autograd.checkpoint"),
  gradcheck = require("lockstep.autograd.gradcheck"),
}

local tensors_kind = check.kind("a tensor or a list of tensors", function(value)
  return core.is_tensor(value) or type(value) == "table"
end)

--- The order is PyTorch's. `gradient` is backward's name for grad_outputs.
local GRAD_SETTINGS = {
  { "outputs", tensors_kind, required = true },
  { "inputs", tensors_kind, required = true },
  { "grad_outputs", tensors_kind },
  { "retain_graph", check.boolean },
  { "create_graph", check.boolean },
  { "only_inputs", check.kind("true", function(value) return value == true end) },
  { "allow_unused", check.boolean },
  { "gradient", tensors_kind },
}

---@param value any
---@return any
local function as_list(value)
  return core.is_tensor(value) and { value } or value
end

--- The engine starts from one tensor, so several are weighted by their gradients and added up.
---@param outputs lk.Tensor[]
---@param gradients table<integer, lk.Tensor>
---@return lk.Tensor
local function weighted_sum(outputs, gradients)
  local total
  for i, output in ipairs(outputs) do
    local gradient = gradients[i] and check.argument("grad", "each of grad_outputs", gradients[i], check.tensor)
    check.argument("grad", "each output", output, check.tensor)
    if gradient and gradient.shape ~= output.shape or not gradient and output:numel() ~= 1 then
      errors.raise("grad", "output %d has shape %s, so grad_outputs needs a tensor of that shape for it", i,
        tostring(output.shape))
    end
    local term = (gradient and output * gradient or output):sum()
    total = total and total + term:to(total.device) or term
  end
  return total
end

--- The gradients of `outputs` with respect to `inputs`, as an array. Each is a tensor or a list, and no tensor's `grad`
--- changes. With allow_unused, an input that no output depends on gives nil. With create_graph, the gradients can be
--- differentiated in turn, and retain_graph defaults to true.
---@usage lk.autograd.grad(outputs, inputs, { gradient or grad_outputs, retain_graph, create_graph = false,
---  only_inputs = true, allow_unused })
---@return lk.Tensor[]
function autograd.grad(...)
  local arguments = table.pack(...)
  -- Of two arguments the second is the inputs, even if it is an empty list.
  local lists_none = arguments.n == 2 and type(arguments[2]) == "table" and next(arguments[2]) == nil
  local given = read_settings("grad", GRAD_SETTINGS, table.unpack(arguments, 1, lists_none and 3 or arguments.n))
  local outputs, gradients = as_list(given.outputs), as_list(given.gradient or given.grad_outputs or {})
  check.argument("grad", "outputs", outputs, check.list)
  if #gradients > #outputs then
    errors.raise("grad", "there are %d grad_outputs for %d outputs", #gradients, #outputs)
  end
  local output, gradient = outputs[1], gradients[1]
  if #outputs > 1 then
    output, gradient = scope.enable_grad(weighted_sum, outputs, gradients), nil
  end
  local grads = core.gradients(output, as_list(given.inputs),
    { gradient = gradient, retain_graph = given.retain_graph, create_graph = given.create_graph })
  for i = #grads, 1, -1 do
    if not grads[i] and not given.allow_unused then
      errors.raise("grad", "the output does not depend on input %d; allow_unused = true gives nil for it", i)
    end
    grads[i] = grads[i] or nil
  end
  return grads
end

return errors.export(autograd)
