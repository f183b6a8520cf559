-- The special functions that Lockstep computes itself agree with closed forms, also where PyTorch is less accurate.
local lk = require("lockstep")
local target = require("support.target")

local function vector(values)
  return lk.tensor(values, { dtype = "float64", device = target.type })
end

local function assert_close(expected, got)
  assert(lk.allclose(got, vector(expected), { rtol = 1e-13, atol = 0 }), tostring(got - vector(expected)))
end

describe("special functions #device", function()
  local EULER, APERY, pi = 0.57721566490153286, 1.2020569031595943, math.pi

  it("give digamma and its derivatives at whole and half numbers", function()
    local x = vector({ 1, 0.5, -0.5 })
    assert_close({ -EULER, -EULER - math.log(4), 2 - EULER - math.log(4) }, x:digamma())
    assert_close({ pi ^ 2 / 6, pi ^ 2 / 2, pi ^ 2 / 2 + 4 }, lk.polygamma(1, x))
    assert_close({ -2 * APERY, -14 * APERY, 16 - 14 * APERY }, lk.polygamma(2, x))
    assert_close({ pi ^ 4 / 15, pi ^ 4, pi ^ 4 + 96 }, lk.polygamma(3, x))
  end)

  it("take no longer far from 0", function()
    assert_close({ pi ^ 2, 1e-300 }, lk.polygamma(1, vector({ -2 ^ 50 - 0.5, 1e300 })))
  end)

  it("invert erf over its whole range", function()
    local values = { -0.999, -0.5, 1e-200, 9e-5, 1.1e-4, 0.01, 0.49, 0.9 }
    assert_close(values, vector(values):erfinv():erf())
    assert_close({ 2 ^ -20, 2 ^ -53 }, vector({ 1 - 2 ^ -20, 1 - 2 ^ -53 }):erfinv():erfc())
  end)
end)
