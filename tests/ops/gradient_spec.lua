-- Backward agrees with finite differences in float64, a check that owes nothing to PyTorch.
local compare = require("ops.harness.compare")
local lk = require("lockstep")
local observe = require("ops.harness.observe")
local smooth_cases = require("ops.harness.smooth")
local target = require("support.target")

local STEP = 1e-6
local TOLERANCE = { relative = 1e-6, floor = 1 }

--- The weighted sum of the results, of which observe.run takes the gradient.
local function objective(case, tensors, records)
  local total = 0
  for index, result in ipairs(observe.call(case, tensors, {})) do
    if records[index].is_differentiable then
      for i, value in ipairs(observe.record("", result).values) do
        total = total + value * observe.weight(i)
      end
    end
  end
  return total
end

local function check(case)
  local tensors = observe.tensors(case)
  local records = observe.run(case, { device = target.type })
  for _, record in ipairs(records) do
    local index = tonumber(record.label:match("^dx(%d+)"))
    if index then
      local elements, slopes = tensors[index]:view({ #record.values }), {}
      for i, value in ipairs(elements:tolist()) do
        elements[i] = value + STEP
        local above = objective(case, tensors, records)
        elements[i] = value - STEP
        slopes[i] = (above - objective(case, tensors, records)) / (2 * STEP)
        elements[i] = value
      end
      local numeric = { label = record.label, dtype = "float64", shape = tensors[index].shape, values = slopes }
      compare.records({ numeric }, { record }, TOLERANCE)
    end
  end
end

describe("gradients agree with finite differences #device", function()
  for name, cases in lk.pairs(smooth_cases()) do
    it(name, function()
      assert(#cases > 0, "this has a gradient, so it needs a small case with arbitrary float64 inputs")
      compare.each(cases, check)
    end)
  end
end)
