-- Bitwise ops, a few more element-wise ones, and the less usual ways to call common ops.
local input = require("ops.harness.input")
local cases, case, program = require("ops.harness.family").new()
local bool, uint8, int32, int64 = input.bool, input.uint8, input.int32, input.int64
local float32, float64 = input.float32, input.float64
local NAN, INF = 0 / 0, math.huge

for _, op in ipairs({ "bitwise_and", "bitwise_or", "bitwise_xor" }) do
  case(op, int64 { 2, 3 }, int32 { 3 })
  case(op, uint8 { 4 }, 6)
  case(op, bool { 6 }, bool { 6 })
  case(op, bool { 3 }, int32 { 3 })
end
for _, op in ipairs({ "bitwise_left_shift", "bitwise_right_shift" }) do
  case(op, int32 { 2, 3 }, int32({ 3 }, 0, 4))
  case(op, uint8({ 3 }, 0, 255), 3)
  case(op, int64.of { 5, -5, -5, 5 }, int64.of { 64, 64, -1, 62 })
  case(op, int32.of { 5, -5 }, 32)
end
for _, dtype in ipairs({ "bool", "uint8", "int32", "int64" }) do
  case("bitwise_not", input[dtype] { 4 })
end
program("return x & y, x | 5, x ~ y, ~x, 1 << y, x >> 1", "return x & y, x | 5, x ^ y, ~x, 1 << y, x >> 1", int64 { 4 },
  int64({ 4 }, 0, 9))

for _, mode in ipairs({ "floor", "trunc" }) do
  case("div", float64 { 2, 3 }, float64({ 3 }, 0.2, 0.7), { rounding_mode = mode })
  case("div", int64.of { 7, -7, 7, -7, (1 << 60) + 1 }, int64.of { 2, 2, -2, -2, -1 }, { rounding_mode = mode })
  case("div", int32 { 4 }, 2.5, { rounding_mode = mode })
  case("div", int32 { 4 }, 0, { rounding_mode = mode })
end
case("div", float64 { 2 }, 2, { rounding_mode = "up" })

for _, decimals in ipairs({ 0, 2, -1 }) do
  case("round", float64({ 5 }, -99, 99), { decimals = decimals })
  case("round", float32.of { 0.125, 25, -35, INF }, { decimals = decimals })
end

case("atan2", float64 { 2, 3 }, float64 { 3 })
case("atan2", float64.of { 0, 0, -0.0, 1 }, float64.of { 0, -1, -1, 0 })
case("atan2", int64 { 3 }, int32 { 3 })

for _, dtype in ipairs({ "float16", "bfloat16", "float32" }) do
  case("nan_to_num", input[dtype].of { NAN, INF, -INF, 1.5 })
end
case("nan_to_num", float64.of { NAN, INF, -INF, 1.5 }, 1, 2, 3)
case("nan_to_num", float32.of { NAN, INF, -INF }, { neginf = 0 })
case("nan_to_num", float64 { 3 })
case("nan_to_num", int32 { 3 })

for _, op in ipairs({ "clamp_min", "clamp_max" }) do
  case(op, float64.of { 0, 1, 2, NAN }, float64.of { 1, 1, 1, 1 })
  case(op, float64.of { 0, 1, 2 }, 1)
end
case("clamp", float64.of { 0, 1, 2 }, { min = float64.of(1) })
case("clamp", float64.of { 0, 1, 1, 0, 2, 2, 1, 3, NAN }, float64.of { 0, 0, 1, 1, 1, 2, 2, 2, 0 }, float64.of(1))

for _, op in ipairs({ "max", "min" }) do
  case(op, float64 { 2, 3 }, float64 { 3 })
  case(op, float64.of { 1, 2 }, int64.of(1))
end
for _, op in ipairs({ "softmax", "log_softmax" }) do
  case(op, input.bfloat16 { 2, 3 }, -1, { dtype = "float32" })
  case(op, int64 { 3 }, 1, "float32")
end

for _, range in ipairs({ { 0.5, 4.5, 1 }, { -1.5, 2.5, 1 }, { 0.5, 5.7, 1.5 }, { 5.5, 0.2, -1.7 }, { 0, 2.5, 1 } }) do
  case("arange", range[1], range[2], range[3], { dtype = "int64" })
end
for _, range in ipairs({ { 0.5, 4.5, 4 }, { -2.7, 4.3, 5 }, { 4.3, -3, 50 }, { 0, 30, 46 }, { 0.9, 1.9, 1 } }) do
  case("linspace", range[1], range[2], range[3], { dtype = "int32" })
end
case("linspace", float32.of(0.5):constant(), int64.of(3), 3)

case("new_zeros", int32 { 4 }, { 2, 3 })
case("new_ones", float64 { 4 }, { 2 }, { dtype = "bool" })
case("new_empty", input.float16 { 4 }, { 2 }):unspecified()
case("new_full", input.bfloat16 { 4 }, { 2 }, 1.5)
program("return x:new_tensor({ 1, 2 }), x:new_zeros(2, 1)", "return x.new_tensor([1, 2]), x.new_zeros(2, 1)",
  int32 { 1 })

return cases
