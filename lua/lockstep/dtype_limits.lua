--- The ranges and precisions of the dtypes.
local check = require("lockstep.check")

local limits = {}

--- The bits of each one's exponent and of its fraction.
local FLOATS = { float16 = { 5, 10 }, bfloat16 = { 8, 7 }, float32 = { 8, 23 }, float64 = { 11, 52 } }
local INTEGERS = {
  uint8 = { bits = 8, min = 0, max = 255 },
  int32 = { bits = 32, min = -(1 << 31), max = (1 << 31) - 1 },
  int64 = { bits = 64, min = math.mininteger, max = math.maxinteger },
}

---@class lk.FloatInfo
---@field dtype string
---@field bits integer
---@field eps number the gap between 1 and the next value
---@field min number
---@field max number
---@field tiny number the least positive normal value
---@field smallest_normal number the same
---@field resolution number a power of ten that is at least eps

--- The bits, eps, min, max, tiny, smallest_normal and resolution of a floating-point dtype, by default float32.
---@param dtype? string
---@return lk.FloatInfo
function limits.finfo(dtype)
  dtype = dtype == nil and "float32" or dtype
  check.argument("finfo", "the dtype", dtype, check.one_of("float32", "float64", "bfloat16", "float16"))
  local exponent_bits, fraction_bits = table.unpack(FLOATS[dtype])
  local bias, eps = (1 << exponent_bits - 1) - 1, 2.0 ^ -fraction_bits
  local greatest, tiny = (2 - eps) * 2.0 ^ bias, 2.0 ^ (1 - bias)
  return {
    dtype = dtype,
    bits = 1 + exponent_bits + fraction_bits,
    eps = eps,
    min = -greatest,
    max = greatest,
    tiny = tiny,
    smallest_normal = tiny,
    resolution = 1 / 10.0 ^ math.floor(-math.log(eps, 10)),
  }
end

--- The bits, min and max of an integer dtype.
---@param dtype string
---@return { dtype: string, bits: integer, min: integer, max: integer }
function limits.iinfo(dtype)
  local info = INTEGERS[check.argument("iinfo", "the dtype", dtype, check.one_of("int64", "int32", "uint8"))]
  return { dtype = dtype, bits = info.bits, min = info.min, max = info.max }
end

return limits
