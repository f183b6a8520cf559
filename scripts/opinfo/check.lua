--- Makes one recorded call, and compares its results and gradients with PyTorch's. The elements are compared as Lua
--- numbers, so that no op under test judges itself.
local differences = require("differences")
local json = require("lockstep.json")
local lk = require("lockstep")
local translate = require("translate")

--- An element may be off by this much of its own size, plus this much of the mean size of its tensor's elements or of
--- 1, whichever is greater. The last term is for sums that cancel.
local TOLERANCES = { float64 = 1e-9, float32 = 2e-5, float16 = 4e-3, bfloat16 = 3e-2 }

---@param tensor lk.Tensor
---@return any[]
local function elements(tensor)
  return tensor:detach():reshape({ tensor:numel() }):tolist() --[[@as any[] ]]
end

---@param got any
---@param expected any
---@param tolerance? number
---@param scale number
---@return boolean
local function is_close(got, expected, tolerance, scale)
  if got == expected or got ~= got and expected ~= expected then
    return true
  end
  return tolerance ~= nil and math.abs(expected) < math.huge
    and math.abs(got - expected) <= tolerance * (math.abs(expected) + scale)
end

---@param number number
---@return boolean
local function is_finite(number)
  return math.abs(number) < math.huge
end

--- An element is right if it is close to PyTorch's, or to the one that PyTorch computes in float64, or no further from
--- that than PyTorch's is. Where only the narrow dtype overflows, the order of the operations decides between an
--- infinity and NaN, so either is right.
---@param got lk.Tensor
---@param encoded table
---@param reader lk.OpInfoReader
---@param tolerance? number
---@return string? fault
local function compare_elements(got, encoded, reader, tolerance)
  local expected = elements(reader:stored(encoded))
  local exact = encoded.exact and elements(reader:stored(encoded.exact)) or expected
  local total = 0.0
  for _, element in ipairs(tolerance and expected or {}) do
    total = total + (is_finite(element) and math.abs(element) or 0)
  end
  local scale = math.max(1, total / math.max(1, #expected))
  for i, element in ipairs(elements(got)) do
    local is_right = is_close(element, expected[i], tolerance, scale) or is_close(element, exact[i], tolerance, scale)
    if not is_right and tolerance and is_finite(exact[i]) then
      is_right = not is_finite(expected[i]) and not is_finite(element)
        or is_finite(expected[i]) and math.abs(element - exact[i]) <= math.abs(expected[i] - exact[i])
    end
    if not is_right then
      return ("element %d is %s, not %s"):format(i, element, expected[i])
    end
  end
  return nil
end

---@param got any
---@param encoded any
---@param reader lk.OpInfoReader
---@param call table
---@return string? fault
local function compare(got, encoded, reader, call)
  if type(encoded) ~= "table" or encoded == json.null or encoded.float then
    local expected = reader:value(encoded)
    return not (got == expected or got ~= got and expected ~= expected) and ("%s, not %s"):format(got, expected) or nil
  end
  local kind = encoded.foreign or ("%s[%s]"):format(encoded.tensor, table.concat(encoded.shape, ", "))
  if translate.text(got) ~= kind then
    return ("%s, not %s"):format(translate.text(got), kind)
  end
  return not call.is_random and compare_elements(got, encoded, reader, TOLERANCES[encoded.tensor]) or nil
end

--- Several return values, and the lists among them, as one list.
---@param values table
---@param into table
---@return table
local function flatten(values, into)
  for i = 1, values.n or #values do
    if type(values[i]) == "table" then
      flatten(values[i], into)
    else
      into.n = into.n + 1
      into[into.n] = values[i]
    end
  end
  return into
end

--- The twin of weights_like in record.py.
---@param result lk.Tensor
---@return lk.Tensor
local function weights_like(result)
  local weights = (lk.arange(1, result:numel() + 1, { device = result.device }) * 7 % 11 - 4.5) / 4
  return weights:to(result.dtype):reshape(result.shape)
end

---@param results table
---@param reader lk.OpInfoReader
---@param call table
---@return string? fault
local function compare_gradients(results, reader, call)
  for i = 1, results.n do
    if lk.is_tensor(results[i]) and results[i].requires_grad then
      results[i]:backward({ gradient = weights_like(results[i]), retain_graph = true })
    end
  end
  for i, encoded in ipairs(call.gradients) do
    local leaf = reader.leaves[i]
    local fault = compare(leaf.grad or lk.zeros_like(leaf), encoded, reader, call)
    if fault then
      return ("gradient %d: %s"):format(i, fault)
    end
  end
  return nil
end

---@param results table
---@param reader lk.OpInfoReader
---@param call table
---@return string? fault
local function compare_all(results, reader, call)
  for i = 1, math.max(results.n, #call.results) do
    local fault = compare(results[i], call.results[i], reader, call)
    if fault then
      return ("result %d: %s"):format(i, fault)
    end
  end
  return #call.gradients > 0 and compare_gradients(results, reader, call) or nil
end

--- What a difference's test is given.
---@class lk.OpInfoOutcome
---@field callee function
---@field arguments table
---@field results table
---@field expected lk.Tensor[] PyTorch's results, where they are tensors
---@field fault string

---@param op string
---@param callee function
---@param call table
---@param reader lk.OpInfoReader
---@return "right"|"wrong"|"refused"|"different" verdict
---@return string? why
---@return string? arguments
return function(op, callee, call, reader)
  local arguments, results = nil, nil
  local finished, fault = pcall(function()
    arguments = reader:arguments(op, call)
    if call.method ~= json.null then
      callee = translate.callee(call.method) or error("there is no method " .. call.method, 0)
    end
    results = flatten(table.pack(callee(table.unpack(arguments, 1, arguments.n))), { n = 0 })
    return compare_all(results, reader, call)
  end)
  if finished and not fault then
    return "right"
  end
  local shown = arguments and translate.text(arguments) or "(...)"
  if not finished then
    return "refused", (tostring(fault):gsub("^[^%s]*%.lua:%d+: ", "")), shown
  end
  local outcome = { callee = callee, arguments = arguments, results = results, expected = {}, fault = fault }
  for i, encoded in ipairs(call.results) do
    outcome.expected[i] = type(encoded) == "table" and encoded.tensor and reader:stored(encoded) or nil
  end
  for _, difference in ipairs(differences) do
    if (" " .. difference.ops .. " "):find(" " .. op .. " ", 1, true) and difference.explains(outcome) then
      return "different", difference.text, shown
    end
  end
  return "wrong", fault, shown
end
