-- Runs both CUDA kernels of every formula and derivative, in every dtype, against the CPU's. The list comes from
-- core/kernels/formulas/all.def, so a new formula needs no entry here. The op cases cover the formulas' meaning.
local expect = require("support.expect")
local gpu = require("backends.gpu")
local lk = require("lockstep")

local LENGTH = 96
local TOLERANCES = { float32 = 2e-5, float64 = 1e-12, bfloat16 = 2 ^ -7, int64 = 0 }

local function load_kernels()
  local path = os.getenv("LOCKSTEP_CUDA_PLUGIN"):gsub("[^/]*$", "liblockstep-formula-kernels.so", 1)
  return assert(package.loadlib(path, "luaopen_formula_kernels"))()
end

--- Few values, so that ties, zeros and the ends of domains are common.
local function draw(dtype)
  local whole = lk.randint(-6, 7, { LENGTH })
  return dtype == "int64" and whole or dtype == "bool" and whole:gt(0) or (whole / 4):to(dtype)
end

--- Every other element of a longer tensor, which no 128-bit access can serve.
local function strided(tensor)
  return lk.stack({ tensor, tensor }, 2):select(2, 1)
end

local function same(tensor)
  return tensor
end

local function check(kernel, dtype, uses_bools)
  local inputs = {}
  for i = 1, kernel.arity do
    inputs[i] = draw(uses_bools and kernel.kind == "MASKED" and i == 1 and "bool" or dtype)
  end
  local function run(device, lay_out)
    local output_dtype = uses_bools and kernel.kind == "PREDICATE" and "bool" or dtype
    local operands = { lay_out(lk.empty({ LENGTH }, { dtype = output_dtype, device = device })) }
    for i, input in ipairs(inputs) do
      operands[i + 1] = lay_out(input:to(device))
    end
    kernel.run(dtype, table.unpack(operands))
    return operands[1]
  end
  local packed = run("cuda", same)
  expect.close(run("cpu", same), packed, TOLERANCES[dtype])
  expect.equal(packed, run("cuda", strided))
end

describe("the element-wise kernels #device", function()
  local _, on_simulator = gpu.spec_makers(it, pending)

  for dtype in lk.pairs(TOLERANCES) do
    on_simulator(("agree with the CPU's in %s, in packs and element by element #simulator"):format(dtype), function()
      lk.manual_seed(1)
      local kernels, failures = load_kernels(), {}
      assert.is_truthy(kernels["tanh.a"])
      for name, kernel in lk.pairs(kernels) do
        local takes_bools = kernel.kind == "PREDICATE" or kernel.kind == "MASKED"
        local exists = kernel.kind ~= "FLOATING" or dtype ~= "int64"
        for _, uses_bools in ipairs(exists and { false, takes_bools or nil } or {}) do
          local passed, problem = pcall(check, kernel, dtype, uses_bools)
          failures[#failures + 1] = not passed and ("%s: %s"):format(name, problem) or nil
        end
      end
      assert.same({}, failures)
    end)
  end
end)
