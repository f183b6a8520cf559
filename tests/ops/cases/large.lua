-- Sizes that reach the threaded paths and the ends of their blocks, tiles and pieces. None is a round number.
local input = require("ops.harness.input")
local cases, case, program = require("ops.harness.family").new()
local int64, float64 = input.int64, input.float64

local function constant(...)
  return float64(...):constant()
end

case("tanh", float64 { 66001 })
case("mul", float64 { 257, 259 }, float64 { 259 })
case("add", input.int32 { 257, 259 }, input.uint8 { 257, 1 })
case("where", input.bool { 66001 }, constant { 66001 }, 0)

-- A reduction costs half as much as a map, so it is threaded from twice the size.
case("sum", constant({ 131101 }, 0, 1))
case("mean", constant { 255, 515 }, 1)
case("max", constant { 255, 515 }, 2)
case("sum", float64({ 2, 16411 }, 0, 1), 2)
case("sum", int64 { 7, 33, 41 }, { 1, 3 })
case("argmin", int64({ 33001 }, 0, 999))
case("min", float64 { 19, 531 }, 1)
case("prod", float64({ 9, 531 }, 0.8, 1.2), 1)

case("softmax", float64({ 7, 2503 }, -9, 9), 2)
case("log_softmax", float64({ 1031, 17 }, -9, 9), 1)
case("cross_entropy", float64({ 1741, 10 }, -9, 9), int64({ 1741 }, 0, 9), { ignore_index = 3, reduction = "sum" })
case("cross_entropy", float64({ 9, 2053 }, -9, 9), int64({ 9 }, 0, 2052), { reduction = "none" })

for _, shape in ipairs({ { 2003, 33 }, { 23, 3, 967 } }) do
  case("channel_moments", float64(shape))
  case("channel_affine", float64(shape, -0.5, 0.5), float64({ shape[2] }, -0.1, 0.1), float64 { shape[2] })
end

case("matmul", float64({ 33, 131 }, -1, 1), float64({ 131, 67 }, -1, 1))
case("matmul", float64({ 5, 37, 65 }, -1, 1), float64({ 5, 65, 47 }, -1, 1))
case("matmul", int64 { 9, 70 }, int64 { 70, 131 })
case("linear", float64({ 3, 11, 131 }, -1, 1), float64({ 67, 131 }, -1, 1), float64 { 67 })

case("index_select", float64 { 31, 67 }, 1, int64({ 131 }, 0, 30))
program("return x:t():clone()", "return x.t()", input.uint8 { 255, 515 })

return cases
