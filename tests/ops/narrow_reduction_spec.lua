-- Reductions of the dtypes that are narrower than the ones which kernels compute in.
local expect = require("support.expect")
local job = require("support.job")
local lk = require("lockstep")
local target = require("support.target")

local WIDENED = { bool = "int64", uint8 = "int64", int32 = "int64", float16 = "float32", bfloat16 = "float32" }

describe("a reduction of a narrow dtype #device", function()
  it("gives what it does on a widened copy, in rows and columns that cross the kernels' blocks", function()
    lk.manual_seed(1)
    for dtype, wide in pairs(WIDENED) do
      for _, case in ipairs({ { { 20000 }, 1 }, { { 2, 2500 }, 2 }, { { 900, 3 }, 1 }, { { 2, 11, 259 }, 2 } }) do
        local shape, dim = case[1], case[2]
        local low, high = dtype == "uint8" and 0 or -250, dtype == "bool" and -248 or 250
        local drawn = lk.randint(low, high, shape, { device = target.type })
        local x = dtype == "bool" and drawn:eq(low) or drawn:to(dtype)
        local copy = x:to(wide)
        local sum = x:sum(dim)
        expect.equal(copy:sum(dim):to(sum.dtype), sum)
        for _, op in ipairs({ "max", "min" }) do
          local values, positions = x[op](x, dim)
          local expected_values, expected_positions = copy[op](copy, dim)
          assert.equal(dtype, values.dtype)
          expect.equal(expected_values, values:to(wide))
          expect.equal(expected_positions, positions)
        end
        assert.is_true(lk.equal(copy:ne(0):sum(dim):gt(0), x:any(dim)))
        assert.is_true(lk.equal(copy:eq(0):sum(dim):eq(0), x:all(dim)))
      end
    end
  end)

  it("finds the first NaN, and multiplies, beyond the first block", function()
    local x = lk.ones({ 5000 }, { dtype = "float16", device = target.type })
    x[3000], x[4500] = 2, 3
    assert.same({ 6, 6 }, { x:prod():item(), x:to("uint8"):prod():item() })
    x[2500], x[4999] = 0 / 0, 0 / 0
    assert.same({ 2499, 2499 }, { x:argmax():item(), x:argmin():item() })
  end)

  it("makes no copy of the tensor", function()
    job.on_ranks(1, function(_, _, device)
      local count = 1 << 17
      for dtype in pairs(WIDENED) do
        lk.set_memory_limit(nil, device)
        local x <close> = lk.ones({ 128, count // 128 }, { dtype = dtype, device = device })
        lk.empty_cache(device)
        lk.set_memory_limit(count * x:element_size() + count // 2, device)
        expect.raises(function() x:clone() end, "out of memory")
        for _, reduce in ipairs({ x.sum, x.prod, x.max, x.amin, x.argmax }) do
          assert.same({ {}, { 1024 }, { 128 } }, { reduce(x).shape, reduce(x, 1).shape, reduce(x, 2).shape })
        end
        if x:element_size() == 1 then
          assert.same({ true, true, count, 1 },
            { x:any(), x:all(), x:sum({ dtype = "float32" }):item(), x:mean({ dtype = "float32" }):item() })
        end
      end
    end)
  end)
end)
