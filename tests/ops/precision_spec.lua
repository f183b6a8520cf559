-- Each float64 case again in float32, which has kernels of its own, against float64 on the CPU.
local compare = require("ops.harness.compare")
local fixtures = require("ops.harness.fixtures")
local lk = require("lockstep")
local observe = require("ops.harness.observe")
local target = require("support.target")

local TOLERANCE = { relative = 2e-5, floor = 1 }

local function converted(tensors, from, to)
  local results = {}
  for i, tensor in ipairs(tensors) do
    results[i] = tensor.dtype == from and tensor:to(to) or tensor
  end
  return results
end

local function is_in_float64(case)
  local dtypes = {}
  for _, described in ipairs(case.inputs) do
    dtypes[described.dtype] = true
  end
  -- float_power computes in float64 whatever it is given.
  return dtypes.float64 and not (dtypes.float32 or case.is_unspecified or case.op == "float_power")
end

local function check_float32(case)
  local narrow = converted(observe.tensors(case), "float64", "float32")
  local expected = observe.run(case, { device = "cpu", tensors = converted(narrow, "float32", "float64") })
  for _, record in ipairs(expected) do
    record.dtype = record.dtype == "float64" and "float32" or record.dtype
  end
  compare.records(expected, observe.run(case, { device = target.type, tensors = narrow }), TOLERANCE)
end

local usual_threads = lk.get_num_threads()
teardown(function()
  lk.set_num_threads(usual_threads)
end)

describe("float32 agrees with float64 #device", function()
  setup(function()
    lk.set_num_threads(2)
  end)

  for _, family in ipairs(require("ops.cases")) do
    if family.name ~= "promotion" then -- whose whole point is that the dtype matters
      it(family.name, function()
        local expected, cases = fixtures.read(family.name), {}
        for _, case in ipairs(family.cases) do
          cases[#cases + 1] = is_in_float64(case) and not expected[case.title].refused and case or nil
        end
        compare.each(cases, check_float32)
      end)
    end
  end
end)

describe("GELU's tanh form in float32 #device", function()
  it("has PyTorch's gradient where the input's cube overflows", function()
    local x = lk.tensor({ -1e19, -1e15, 1e15, 1e19 }, { device = target.type, requires_grad = true })
    lk.nn.functional.gelu(x, { approximate = "tanh" }):sum():backward()
    assert.same({ 0, 0, 1, 1 }, x.grad:tolist())
  end)
end)

describe("the number of threads", function()
  it("changes no bit of a result or a gradient", function()
    compare.each(require("ops.cases.large"), function(case)
      local how = { device = "cpu", tensors = observe.tensors(case) }
      lk.set_num_threads(3)
      local shared_out = observe.run(case, how)
      lk.set_num_threads(1)
      compare.records(observe.run(case, how), shared_out, compare.EXACTLY)
    end)
  end)
end)
