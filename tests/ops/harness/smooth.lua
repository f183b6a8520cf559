-- Chooses the cases that finite differences can check.
local fixtures = require("ops.harness.fixtures")
local input = require("ops.harness.input")

local MOST_ELEMENTS = 80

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

--- Returns a list of them, which may be empty, for each op that has a gradient.
return function()
  local smooth_cases = {}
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
  return smooth_cases
end
