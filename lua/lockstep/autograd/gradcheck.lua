--- Compares the gradients of a function with finite differences.
local check = require("lockstep.check")
local core = require("lockstep.core")
local defer = require("lockstep.defer")
local errors = require("lockstep.errors")
local ops = require("lockstep.ops")
local scope = require("lockstep.scope")

local OPTIONS = {
  eps = check.positive,
  atol = check.non_negative,
  rtol = check.non_negative,
  raise_exception = check.boolean,
}

--- Returns all of the function's floating-point results as one vector.
---@param fn function
---@param inputs any[]
---@return lk.Tensor
local function evaluate(fn, inputs)
  local parts = {}
  for _, result in ipairs({ fn(table.unpack(inputs)) }) do
    for _, output in ipairs(type(result) == "table" and result or { result }) do
      if core.is_tensor(output) and output:is_floating_point() then
        parts[#parts + 1] = output:flatten():to("cpu", "float64")
      end
    end
  end
  if #parts == 0 then
    errors.raise("gradcheck", "the function returned no floating-point tensor")
  end
  return ops.cat(parts)
end

--- Computes the Jacobian by backward, indexed as [output element][input element].
---@param fn function
---@param inputs any[]
---@param x lk.Tensor
---@return number[][]
local function by_backward(fn, inputs, x)
  local output, rows = evaluate(fn, inputs), {}
  for i = 1, #output do
    local grad = output.requires_grad and core.gradients(output[i], { x }, { retain_graph = true })[1]
    rows[i] = (grad or ops.zeros_like(x)):flatten():tolist()
  end
  return rows
end

--- Computes the Jacobian's column for one element of x by finite differences.
---@param fn function
---@param inputs any[]
---@param x lk.Tensor
---@param element integer
---@param eps number
---@return number[]
local function by_differences(fn, inputs, x, element, eps)
  local position, rest, shape = {}, element - 1, x.shape
  for dim = #shape, 1, -1 do
    position[dim], rest = rest % shape[dim] + 1, rest // shape[dim]
  end
  local cell = x:detach()[position]
  local value = cell:item()
  local _ <close> = defer(function()
    cell:fill_(value)
  end)
  cell:fill_(value + eps)
  local above = evaluate(fn, inputs):detach()
  cell:fill_(value - eps)
  return ((above - evaluate(fn, inputs):detach()) / (2 * eps)):tolist()
end

---@param fn function
---@param inputs any[]
---@param index integer
---@param options table<string, any>
---@return string? difference
local function first_difference(fn, inputs, index, options)
  local x = inputs[index]
  local analytic = by_backward(fn, inputs, x)
  for element = 1, x:numel() do
    for output, numeric in ipairs(by_differences(fn, inputs, x, element, options.eps or 1e-6)) do
      local found = analytic[output][element]
      local agrees = math.abs(found - numeric) <= (options.atol or 1e-5) + (options.rtol or 1e-3) * math.abs(numeric)
      if not agrees then
        local advice = x.dtype == "float64" and "" or ("; they are unreliable in %s, so use float64"):format(x.dtype)
        return ("the gradient of output element %d with respect to element %d of input %d is %g, but finite "
          .. "differences give %g%s"):format(output, element, index, found, numeric, advice)
      end
    end
  end
end

--- Returns true, or raises an error that names the first difference. Inputs should be float64.
---@usage lk.autograd.gradcheck(fn, inputs, { eps = 1e-6, atol = 1e-5, rtol = 1e-3, raise_exception = true })
---@param fn function
---@param inputs any[]|lk.Tensor the function's arguments; those that require a gradient are checked
---@param options? { eps?: number, atol?: number, rtol?: number, raise_exception?: boolean }
---@return boolean
return function(fn, inputs, options)
  check.argument("gradcheck", "the function", fn, check.callable)
  local given = check.options("gradcheck", options, OPTIONS)
  local arguments = core.is_tensor(inputs) and { inputs } or check.argument("gradcheck", "inputs", inputs, check.table)
  local _ <close> = scope.enable_grad()
  local checked = false
  for index, input in ipairs(arguments) do
    if core.is_tensor(input) and input.requires_grad then
      checked = true
      local difference = first_difference(fn, arguments, index, given)
      if difference and given.raise_exception == false then
        return false
      elseif difference then
        errors.raise("gradcheck", "%s", difference)
      end
    end
  end
  if not checked then
    errors.raise("gradcheck", "no input requires a gradient")
  end
  return true
end
