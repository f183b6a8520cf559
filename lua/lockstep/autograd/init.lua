local check = require("lockstep.check")
local core = require("lockstep.core")
local errors = require("lockstep.errors")

---@class lk.autograd
local autograd = {
  Function = require("lockstep.autograd.function"),
  checkpoint = require("lockstep.autograd.checkpoint"),
  gradcheck = require("lockstep.autograd.gradcheck"),
}

---@class lk.GradOptions
---@field gradient? lk.Tensor
---@field grad_outputs? lk.Tensor
---@field retain_graph? boolean
---@field create_graph? boolean
---@field allow_unused? boolean

local GRAD_OPTIONS = {
  gradient = check.tensor,
  grad_outputs = check.tensor,
  retain_graph = check.boolean,
  create_graph = check.boolean,
  allow_unused = check.boolean,
}

--- The gradients of `output` with respect to `inputs`, as an array. No tensor's `grad` changes.
--- With allow_unused, an input that the output does not depend on gives nil. With create_graph, the gradients
--- can be differentiated in turn, and retain_graph defaults to true.
---@usage lk.autograd.grad(output, inputs, { gradient or grad_outputs, retain_graph, allow_unused,
---  create_graph = false })
---@param output lk.Tensor
---@param inputs lk.Tensor[]|lk.Tensor
---@param options? lk.GradOptions
---@return lk.Tensor[]
function autograd.grad(output, inputs, options)
  local given = check.options("grad", options, GRAD_OPTIONS)
  local grads = core.gradients(output, core.is_tensor(inputs) and { inputs } or inputs, {
    gradient = given.gradient or given.grad_outputs,
    retain_graph = given.retain_graph,
    create_graph = given.create_graph,
  })
  for i = #grads, 1, -1 do
    if not grads[i] and not given.allow_unused then
      errors.raise("grad", "the output does not depend on input %d; allow_unused = true gives nil for it", i)
    end
    grads[i] = grads[i] or nil
  end
  return grads
end

return errors.export(autograd)
