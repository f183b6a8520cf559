local input = require("ops.harness.input")
local cases, case = require("ops.harness.family").new()
local bfloat16, float64, int64 = input.bfloat16, input.float64, input.int64
local inf, nan = math.huge, 0 / 0

for _, name in ipairs({ "nansum", "nanmean" }) do
  case(name, float64 { 2, 3 })
  case(name, float64.of { { 1, nan, 2 }, { nan, 4, 8 } }, 2, true)
  case(name, float64.of { { nan, nan }, { 1, inf } }:constant(), -1)
  case(name, bfloat16 { 2, 3 }, { 1, 2 }, { dtype = "float32" })
  case(name, float64 { 0 })
end
case("nansum", int64 { 3 })

case("aminmax", float64 { 2, 3 })
case("aminmax", float64 { 2, 3 }, { dim = 2, keepdim = true })
case("aminmax", int64 { 0 })
for _, name in ipairs({ "var_mean", "std_mean" }) do
  case(name, float64 { 2, 3 })
  case(name, float64 { 2, 3, 2 }, { 1, 3 }, { correction = 0, keepdim = true })
  case(name, float64 { 2, 3 }, 2, false)
  case(name, int64 { 3 })
end
for _, p in ipairs({ 2, 1, 3, inf }) do
  case("renorm", float64 { 3, 2, 2 }, p, 1, 1.9)
end
case("renorm", float64.of { { 0, 0 }, { 3, 4 } }, 2, 1, 1)
case("renorm", float64 { 3 }, 2, 1, 1)
case("renorm", float64 { 2, 2 }, 0, 1, 1)

for _, name in ipairs({ "cov", "corrcoef" }) do
  case(name, float64 { 3, 4 })
  case(name, float64 { 4 })
  case(name, int64 { 2, 4 })
  case(name, float64 { 2, 2, 2 })
end
case("cov", float64 { 2, 4 }, { correction = 0, fweights = int64({ 4 }, 1, 3) })
case("cov", float64 { 2, 4 }, { aweights = float64({ 4 }, 0.5, 2), fweights = int64({ 4 }, 1, 3) })
case("cov", float64 { 2, 4 }, { fweights = int64({ 3 }, 1, 3) })

for _, name in ipairs({ "cummax", "cummin", "logcumsumexp" }) do
  case(name, float64 { 2, 7 }, 2)
  case(name, float64 { 5, 2 }, 1)
  case(name, float64 {}, 1)
  case(name, float64 { 0, 2 }, 2)
  case(name, float64.of { 2, 2, 1, 1, inf, nan, 0, nan }:constant(), 1)
  case(name, float64 { 2 }, 2)
end
case("cummax", int64 { 9 }, 1)
case("cummin", input.bool { 5 }, 1)
case("logcumsumexp", float64.of { 1, -inf, -inf, 1000, 999 }, 1)
case("logcumsumexp", bfloat16 { 9 }, 1)

for _, k in ipairs({ 1, 3, 0, 4 }) do
  case("kthvalue", float64 { 2, 3 }, k)
end
case("kthvalue", float64 { 3, 2 }, 2, 1, true)
case("kthvalue", float64 {}, 1)
case("kthvalue", float64.of { nan, 1, 2 }, 3)
case("mode", int64.of { { 3, 1, 3, 1, 2 }, { 5, 4, 4, 9, 4 } })
case("mode", float64 { 3, 2 }, 1, true)
case("mode", float64 {})
case("mode", float64 { 2, 0 })
case("msort", float64 { 3, 2 })

for _, reduce in ipairs({ "sum", "mean", "prod", "amax", "amin" }) do
  for _, include_self in ipairs({ true, false }) do
    local options = { include_self = include_self }
    case("scatter_reduce", float64 { 4, 2 }, 1, int64({ 6, 2 }, 0, 2), float64 { 6, 2 }, reduce, options)
    case("scatter_reduce", float64 { 3, 3 }, 2, int64({ 2, 4 }, 0, 2), float64 { 2, 4 }, reduce, options)
    case("scatter_reduce", int64 { 3 }, 1, int64({ 5 }, 1, 2), int64 { 5 }, reduce, options)
  end
  case("scatter_reduce", float64.of { 2, 7, 0 }, 1, int64.of { 0, 0, 0, 2, 2 }, float64.of { 2, 2, 0, 3, 3 }, reduce)
  case("scatter_reduce", float64 {}, 1, int64.of(0), float64 {}, reduce)
  case("scatter_reduce", float64 { 2 }, 1, int64.of { 2 }, float64 { 1 }, reduce)
  if reduce ~= "sum" then
    case("index_reduce", float64 { 2, 3 }, 2, int64.of { 2, 0, 2 }, float64 { 2, 3 }, reduce, { include_self = false })
  end
end
case("scatter_reduce", float64.of { 0, 0 }:constant(), 1, int64.of { 0, 0, 1 }, float64.of { 1, nan, -inf }:constant(),
  "amax", { include_self = false })
case("scatter_reduce", int64 { 3, 3 }, 2, int64({ 2, 4 }, 0, 2), int64 { 3, 5 }, "amin")
case("scatter_reduce", float64 { 2 }, 1, int64 { 0 }, float64 { 0 }, "amax")
case("scatter_reduce", float64 { 2 }, 1, int64.of { 0, 1 }, float64 { 1 }, "sum")
case("scatter_reduce", float64 { 2 }, 1, int64.of { 0 }, float64 { 1 }, "median")
case("index_reduce", float64 { 2, 3 }, 1, int64.of { 0 }, float64 { 1, 2 }, "mean")

return cases
