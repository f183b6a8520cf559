local input = require("ops.harness.input")
local cases, case, program = require("ops.harness.family").new()
local int64, float64 = input.int64, input.float64

for _, dims in ipairs({ { 1 }, { -1 }, { 1, 3 }, {}, { 2, 2 }, { 4 } }) do
  case("flip", float64 { 2, 3, 2 }, dims)
end
case("flip", float64 {}, { 1 })
case("flip", float64 { 0, 3 }, { 1, 2 })
case("flip", input.bool { 3 }, { 1 })

for _, counts in ipairs({ { 2 }, { 2, 1 }, { 2, 1, 2 }, { 1, 1 }, { 0, 2 }, { -1 } }) do
  case("tile", float64 { 2, 3 }, counts)
end
case("tile", float64 {}, { 3 })
case("tile", int64 { 1, 2 }, { 3, 2 })

for _, repeats in ipairs({ 0, 1, 3, -1 }) do
  case("repeat_interleave", float64 { 2, 3 }, repeats)
  case("repeat_interleave", float64 { 2, 3 }, repeats, -1)
end
case("repeat_interleave", float64 { 2, 1, 2 }, 2, 2)
case("repeat_interleave", float64 {}, 2)
case("repeat_interleave", float64 { 2 }, 2, 2)

for _, diagonal in ipairs({ 0, 1, -1, 3, -4 }) do
  case("diag", float64 { 2 }, diagonal)
  case("diag", float64 { 2, 3 }, diagonal)
  case("diag", float64 { 3, 2 }, diagonal)
end
case("diag", float64 { 0 })
case("diag", float64 { 0, 2 })
case("diag", input.bfloat16 { 2 })
case("diag", int64 { 2 })
case("diag", float64 { 2, 2, 2 })

-- Each is a copy, whatever its arguments.
program("x:flip({}):add_(1); x:tile({ 1 }):add_(1); x:tile({ 2, 2 }):add_(1); x:repeat_interleave(2, 1):add_(1); "
  .. "x:diag():add_(1); return x * 1", "return x * 1", float64 { 1, 1 }:constant())

return cases
