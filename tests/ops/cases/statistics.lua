-- Variances, norms, logsumexp and running sums.
local input = require("ops.harness.input")
local cases, case = require("ops.harness.family").new()
local float64 = input.float64

local NAN, INF = 0 / 0, math.huge

for _, op in ipairs({ "var", "std" }) do
  case(op, float64 { 2, 3 })
  case(op, float64 { 2, 3 }, 1)
  case(op, float64 { 2, 3 }, -1, false, true)
  case(op, float64 { 2, 2, 2 }, { 1, 3 }, { correction = 2, keepdim = true })
  case(op, float64 { 3 }, { unbiased = false })
  case(op, float64 {}:constant())
  case(op, float64 { 0, 2 }, 1)
  case(op, float64 { 0, 2 }, 2)
  case(op, float64 { 2 }:constant(), { correction = 3 })
  case(op, float64.of { { 2, 2 }, { NAN, 1 } }, 2)
  case(op, input.float32.of { 1e6, 1e6 + 0.0625, 1e6 + 0.25 }:constant())
    :in_python(("return x.double().%s().float()"):format(op))
  case(op, input.int64 { 3 })
end

for _, p in ipairs({ 2, 1, 3, 0.5, -1, INF, -INF }) do
  case("norm", float64 { 2, 3 }, p, 2)
  case("normalize", float64 { 2, 3 }, p)
end
for _, p in ipairs({ 2, 1, 3, 0.5, INF }) do
  case("norm", float64.of { { 0, 0, 0 }, { -2, 0, 2 } }, p, 2, true)
end
case("norm", float64.of { 0, 3, -1 }:constant(), 0)
case("norm", float64 { 2, 3 })
case("norm", float64 { 2, 2, 2 }, { dim = { 1, -1 }, keepdim = true })
case("norm", float64 {})
case("norm", float64 { 0, 2 }, 2, 1)
case("norm", input.float32 { 3 }, { dtype = "float64" })
case("norm", input.float16.of { 300, 400 })
case("norm", input.int64 { 3 })
case("normalize", float64 { 3 }, { dim = -1 })
case("normalize", float64 { 2, 3 }, 2, 1, 9)
case("normalize", float64 { 0, 3 })
case("normalize", float64.of { { 0, 0 }, { 3, 4 } })
case("normalize", float64 { 3 })

case("logsumexp", float64 { 2, 3 }, 1)
case("logsumexp", float64 { 2, 2, 2 }, { 1, 3 }, true)
case("logsumexp", float64 {}, 1)
case("logsumexp", float64 { 2, 0 }, 2)
case("logsumexp", float64 { 0, 2 }, 2)
case("logsumexp", float64.of { { 1000, 1001 }, { -INF, 0 }, { -INF, -INF }, { INF, 0 }, { NAN, 0 } }, 2)
case("logsumexp", input.int64 { 3 }, 1)

for dim = 1, 3 do
  case("cumsum", float64 { 2, 3, 2 }, dim)
end
case("cumsum", float64 {}, 1)
case("cumsum", float64 { 2, 0 }, -1)
case("cumsum", float64.of { 1, INF, -INF, 1 }, 1)
case("cumsum", input.int32 { 4 }, 1, { dtype = "float32" })
case("cumsum", float64({ 2, 1031 }, 0, 1), 2)
case("cumsum", input.int64 { 2, 37, 261 }, 2)
for _, dtype in ipairs({ "bool", "uint8", "int32" }) do
  case("cumsum", input[dtype] { 4 }, 1)
end

for _, dtype in ipairs({ "float16", "bfloat16" }) do
  for _, op in ipairs({ "var", "std", "norm", "normalize", "logsumexp", "cumsum" }) do
    case(op, input[dtype] { 2, 3 }, { dim = 2 })
  end
end

return cases
