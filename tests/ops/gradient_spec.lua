-- Backward agrees with finite differences in float64, a check that owes nothing to PyTorch.
local compare = require("ops.harness.compare")
local fixtures = require("ops.harness.fixtures")
local input = require("ops.harness.input")
local lk = require("lockstep")
local observe = require("ops.harness.observe")
local target = require("support.target")

local STEP, MOST_ELEMENTS = 1e-6, 80
local TOLERANCE = { relative = 1e-6, floor = 1 }

local function is_differentiable(records)
  return #records > 0 and records[#records].label:find("^dx") ~= nil
end

--- Values that a case spells out are there to sit on ties and poles, where a difference means nothing. Nor has
--- the mean of no items a slope, being NaN.
local function is_smooth(case, records)
  local first = records[1].values[1]
  if first ~= first then
    return false
  end
  for _, described in ipairs(case.inputs) do
    local wrong_kind = described.given or described.dtype ~= "float64"
    if described.requires_grad and (wrong_kind or input.count(described.shape) > MOST_ELEMENTS) then
      return false
    end
  end
  return records[1].dtype == "float64" and not (case.lua or ""):find("detach")
end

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
  local smooth_cases = {} -- for each op that has a gradient
  for _, family in ipairs(require("ops.cases")) do
    local expected = fixtures.read(family.name)
    for _, case in ipairs(family.cases) do
      local name, records = case.op or family.name .. " programs", expected[case.title] or {}
      if is_differentiable(records) then
        smooth_cases[name] = smooth_cases[name] or {}
        if is_smooth(case, records) then
          table.insert(smooth_cases[name], case)
        end
      end
    end
  end

  for name, cases in lk.pairs(smooth_cases) do
    it(name, function()
      assert(#cases > 0, "this has a gradient, so it needs a small case with arbitrary float64 inputs")
      compare.each(cases, check)
    end)
  end
end)
