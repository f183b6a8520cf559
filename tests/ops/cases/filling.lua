-- Ops that write over a part of a tensor, or around it.
local input = require("ops.harness.input")
local cases, case = require("ops.harness.family").new()
local bool, int64, float64 = input.bool, input.int64, input.float64

local NAN, INF = 0 / 0, math.huge

case("masked_fill", float64 { 2, 3 }, bool { 2, 3 }, 7)
case("masked_fill", float64 { 2, 3 }, bool.of { 1, 0, 1 }, float64 {})
case("masked_fill", float64 { 2 }, bool { 2, 2 }, 7)
case("masked_fill", float64.of { NAN, 1, 2 }, bool.of { 1, 1, 0 }, -INF)
case("masked_fill", float64 {}, bool.of(1), 7)
case("masked_fill", float64 { 0, 2 }, bool { 2 }, 7)
case("masked_fill", float64 { 2 }, int64 { 2 }, 7)
case("masked_fill", float64 { 2 }, bool { 2 }, float64 { 2 })
case("masked_fill", float64 { 2 }, bool { 3 }, 7)

for _, op in ipairs({ "tril", "triu" }) do
  for _, diagonal in ipairs({ -9, -1, 1, 9 }) do
    case(op, float64 { 2, 3 }, diagonal)
  end
  case(op, float64 { 2, 3, 2 })
  case(op, float64.of { { NAN, INF }, { INF, NAN } })
  case(op, float64 { 0, 2 })
  case(op, float64 { 2 })
end

case("scatter_add", float64 { 2, 3 }, 2, int64.of { { 0, 0 }, { 2, 1 } }, float64 { 2, 2 })
case("scatter_add", float64 { 2, 3 }, 1, int64.of { { 0, 1 }, { 0, 0 }, { 1, 0 } }, float64 { 3, 2 })
case("scatter", float64 { 2, 3 }, 2, int64.of { { 0, 2 }, { 2, 1 } }, float64 { 2, 2 })
case("scatter", float64 { 2, 3 }, -1, int64.of { { 1 }, { 0 } }, 7)
for _, op in ipairs({ "scatter", "scatter_add" }) do
  case(op, float64 { 3 }, 1, int64.of { 2 }, float64 { 2 }:constant())
  case(op, float64 {}, 1, int64.of(0), float64 {})
  case(op, float64 { 2 }, 1, int64 { 0 }, float64 { 0 })
  case(op, float64 { 2 }, 1, int64.of { 2 }, float64 { 1 })
  case(op, float64 { 2 }, 1, int64.of { -1 }, float64 { 1 })
  case(op, float64 { 2 }, 1, int64.of { 0, 1 }, float64 { 1 })
  case(op, float64 { 2 }, 1, int64.of { 0 }, input.float32 { 1 })
end

case("pad", float64 { 2, 2 }, { 1, 2 })
case("pad", float64 { 2, 3 }, { -1, 1, 1, -1 }, "constant", 7)
case("pad", float64 { 0, 2 }, { 0, 0, 1, 0 }, { value = 7 })
case("pad", float64 { 2 }, { -2, 0 })
case("pad", float64 {}, {})
case("pad", float64 { 2 }, { 1 })
case("pad", float64 { 2 }, { 1, 1, 1, 1 })
case("pad", float64 { 2 }, { -3, 2 })
for _, mode in ipairs({ "reflect", "replicate", "circular" }) do
  case("pad", float64 { 1, 3 }, { 2, 1 }, mode)
  case("pad", float64 { 1, 2, 3 }, { 0, 2, 1, 0 }, mode)
  case("pad", float64 { 1, 4 }, { -1, 2 }, mode)
  case("pad", float64 { 1, 2 }, { 3, 0 }, mode)
  case("pad", float64 { 1, 2 }, { 1, 0 }, mode, 7)
end

for _, dtype in ipairs({ "bool", "uint8", "int64", "float16", "bfloat16" }) do
  local maker = input[dtype]
  case("masked_fill", maker { 3 }, bool.of { 1, 0, 1 }, 1.5)
  case("tril", maker { 2, 2 })
  case("scatter_add", maker { 2 }, 1, int64.of { 1, 1, 0 }, maker { 3 })
  case("pad", maker { 2 }, { 1, 0 }, { value = 1 })
end

return cases
