-- schedule: long
-- Every case gives PyTorch's values, dtypes, shapes and gradients, however its inputs lie in memory.
local compare = require("ops.harness.compare")
local declared = require("ops.harness.declared")
local fixtures = require("ops.harness.fixtures")
local input = require("ops.harness.input")
local lk = require("lockstep")
local observe = require("ops.harness.observe")
local target = require("support.target")

local function check_refused(case, how)
  local accepted, message = pcall(observe.run, case, how)
  accepted = pcall(lk.synchronize) and accepted -- where a GPU reports a bad index
  assert(not accepted, "this should have been refused")
  assert(not tostring(message):find("attempt to"), message)
end

local function check(case, expected, how)
  how.device = target.type
  if expected.refused then
    check_refused(case, how)
  elseif case.is_unspecified then
    compare.outlines(expected, observe.run(case, how))
  else
    compare.records(expected, fixtures.digest(observe.run(case, how)))
  end
end

local function category(dtype)
  return dtype == "bool" and 0 or input.is_floating(dtype) and 2 or 1
end

--- An op in place gives what it otherwise would, if that fits in its first argument.
local function check_in_place(case, expected)
  local first, result = case.arguments[1], expected[1]
  if expected.refused or category(result.dtype) > category(first.dtype)
    or table.concat(result.shape, ",") ~= table.concat(first.shape, ",") then
    check_refused(case, { device = target.type, in_place = true })
  elseif result.dtype == first.dtype then
    check(case, expected, { in_place = true, layout = "stepped" })
    check(case, { result }, { in_place = true, no_grad = true })
  end
end

local function those(cases, wanted)
  local chosen = {}
  for _, case in ipairs(cases) do
    chosen[#chosen + 1] = wanted(case) and case or nil
  end
  return chosen
end

local usual_threads = lk.get_num_threads()
teardown(function()
  lk.set_num_threads(usual_threads)
end)

describe("ops agree with PyTorch #device", function()
  setup(function()
    lk.set_num_threads(2)
  end)

  for _, family in ipairs(require("ops.cases")) do
    local expected = fixtures.read(family.name)

    it(family.name, function()
      compare.each(family.cases, function(case)
        check(case, assert(expected[case.title], "there is no fixture; see tests/fixtures/README.md"), {})
      end)
    end)

    for _, layout in ipairs({ "transposed", "stepped" }) do
      local strided = those(family.cases, function(case)
        local first = case.inputs[1]
        return first and not case.is_dense_only and (layout == "stepped" or #first.shape > 1)
      end)
      it(("%s, on %s views"):format(family.name, layout), function()
        compare.each(strided, function(case)
          check(case, expected[case.title], { layout = layout })
        end)
      end)
    end

    local with_formats = those(family.cases, function(case)
      local first = case.inputs[1]
      return first and not case.is_dense_only and (#first.shape == 4 or #first.shape == 5)
    end)
    if #with_formats > 0 then
      it(family.name .. ", with channels last", function()
        compare.each(with_formats, function(case)
          check(case, expected[case.title], { layout = "channels_last" })
        end)
      end)
    end

    local with_variant = those(family.cases, function(case)
      return case.op and declared[case.op .. "_"] and input.is(case.arguments[1])
    end)
    if #with_variant > 0 then
      it(family.name .. ", in place", function()
        compare.each(with_variant, function(case)
          check_in_place(case, expected[case.title])
        end)
      end)
    end
  end
end)
