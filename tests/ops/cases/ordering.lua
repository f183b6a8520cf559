-- Sorting. PyTorch's topk leaves ties in any order, so those are compared with its stable sort.
local input = require("ops.harness.input")
local cases, case, program = require("ops.harness.family").new()
local int64, float64 = input.int64, input.float64

local NAN, INF = 0 / 0, math.huge

for _, descending in ipairs({ false, true }) do
  local stably = { descending = descending, stable = true }
  case("sort", float64 { 2, 3, 2 }, { dim = 2, descending = descending })
  case("sort", float64.of { 1, NAN, -INF, 0.0, INF, -0.0, NAN, 1, 0.0, -1 }, stably)
  case("sort", int64 { 3, 131 }, stably)
  case("argsort", int64.of { math.maxinteger, 0, math.maxinteger - 1, math.mininteger }, stably)
  case("topk", float64 { 2, 5 }, 2, -1, descending)
  case("topk", float64 { 4, 2 }, 3, { dim = 1, largest = descending })
  case("topk", float64.of { 1, NAN, -INF, INF }, 4, { largest = descending })
end
case("argsort", float64 { 3, 2 }, 1, true)
for _, op in ipairs({ "sort", "argsort" }) do
  case(op, float64 {})
  case(op, float64 { 2, 0 })
  case(op, float64 { 0, 2 })
end
for _, dtype in ipairs({ "bool", "uint8", "int32", "float16", "bfloat16" }) do
  case("sort", input[dtype] { 5 }, { stable = true })
end

case("topk", float64 {}, 1)
case("topk", float64 { 2, 3 }, 0)
case("topk", float64 { 0, 3 }, 2)
case("topk", float64 { 3 }, 4)
case("topk", float64 { 3 }, -1)
case("topk", input.bfloat16 { 5 }, 2)
program("return x:topk(41)", "v, i = x.sort(descending=True, stable=True); return v[:, :41], i[:, :41]",
  int64 { 2, 331 })

return cases
