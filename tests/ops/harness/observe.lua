-- Runs a case in Lockstep. What it sees is a list of records, { label, dtype, shape, values }: one for each result,
-- and one for the gradient of each input that got one. scripts/fixtures/reference.py does the same in PyTorch.
local declared = require("ops.harness.declared")
local family = require("ops.harness.family")
local input = require("ops.harness.input")
local layouts = require("ops.harness.layouts")
local lk = require("lockstep")

local observe = {}

function observe.record(label, value)
  if type(value) == "boolean" then
    return { label = label, dtype = "boolean", shape = {}, values = { value and 1 or 0 } }
  end
  local host = value:detach():to("cpu")
  local values = (host.dtype == "bool" and host:to("uint8") or host):reshape({ host:numel() }):tolist()
  return { label = label, dtype = value.dtype, shape = value.shape, values = values }
end

--- The dense CPU tensors of a case, in the order of case.inputs.
function observe.tensors(case)
  local tensors = {}
  for seed, described in ipairs(case.inputs) do
    tensors[seed] = lk.tensor(described:elements(seed), { dtype = described.dtype }):reshape(described.shape)
  end
  return tensors
end

--- What element i of a result is weighted by in backward. Every floating dtype holds it exactly.
function observe.weight(i)
  return (i * 7 % 11 - 4.5) / 4
end

local function weights_like(result)
  local period = {}
  for i = 1, 11 do
    period[i] = observe.weight(i)
  end
  local count = result:numel()
  local repeated = lk.tensor(period, { dtype = result.dtype }):expand({ count // 11 + 1, 11 }):flatten()
  return repeated:narrow(1, 1, count):reshape(result.shape)
end

local function substitute(value, remaining)
  if input.is(value) then
    return table.remove(remaining, 1)
  elseif type(value) ~= "table" then
    return value
  end
  local copy = {}
  for key, item in lk.pairs(value) do
    copy[key] = substitute(item, remaining)
  end
  return copy
end

local function function_of(case, how)
  if case.lua then
    return assert(load("local lk, x, y, z = require('lockstep'), ... " .. case.lua, "=the program"))
  end
  local name = how.in_place and case.op .. "_" or case.op
  local call = assert(declared[name], "there is no such op").call
  if name:sub(-1) ~= "_" then
    return call
  end
  return function(x, ...)
    local changed = layouts[how.layout or "dense"](x) -- a leaf may not be changed
    assert(rawequal(call(changed, ...), changed), "an in-place op must return its first argument")
    return changed
  end
end

--- A copy of the case's arguments, with these tensors as its inputs.
function observe.arguments(case, tensors)
  return substitute(case.arguments, table.move(tensors, 1, #tensors, 1, {}))
end

--- Calls the case on these tensors, and returns a list of its results.
function observe.call(case, tensors, how)
  local arguments = observe.arguments(case, tensors)
  if case.op and #tensors == 0 then
    if not family.is_options(arguments[#arguments]) then
      arguments[#arguments + 1] = {}
    end
    arguments[#arguments].device = how.device
  end
  local results = { function_of(case, how)(table.unpack(arguments)) }
  return type(results[1]) == "table" and results[1] or results
end

--- `how` has: device; layout, a name from layouts.lua; in_place; no_grad; create_graph; tensors, to use instead
--- of the case's own.
function observe.run(case, how)
  local function place(tensor)
    return layouts[how.layout or "dense"](tensor:to(how.device))
  end
  local leaves, records = {}, {}
  for i, tensor in ipairs(how.tensors or observe.tensors(case)) do
    leaves[i] = place(tensor):detach()
    leaves[i].requires_grad = case.inputs[i].requires_grad and not how.no_grad
  end
  for i, result in ipairs(observe.call(case, leaves, how)) do
    records[i] = observe.record("y" .. i, result)
    if type(result) ~= "boolean" then
      assert(result.device:find(how.device, 1, true), "the result is on " .. result.device)
      if result.requires_grad then
        records[i].is_differentiable = true
        local weights = place(weights_like(result))
        result:backward({ gradient = weights, retain_graph = true, create_graph = how.create_graph })
      end
    end
  end
  for i, leaf in ipairs(leaves) do
    records[#records + 1] = leaf.grad and observe.record("dx" .. i, leaf.grad)
  end
  return records
end

return observe
