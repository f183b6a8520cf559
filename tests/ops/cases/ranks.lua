-- Ops that search, count and rank values, and running products.
local input = require("ops.harness.input")
local cases, case = require("ops.harness.family").new()
local int64, float32, float64 = input.int64, input.float32, input.float64
local NAN, INF = 0 / 0, math.huge

case("cumprod", float64 { 2, 3, 2 }, 2)
case("cumprod", float64({ 2, 300 }, 0.9, 1.1), -1)
case("cumprod", float64.of { { 2, 0, 3, 4 }, { 0, 2, 0, 3 }, { 2, 3, 4, 0 } }, 2)
case("cumprod", input.int32 { 4 }, 1)
case("cumprod", int64 { 4 }, 1, { dtype = "float32" })
case("cumprod", float64 {}, 1)
case("cumprod", float64 { 0, 2 }, 1)

local steps = float64.of { 1, 3, 3, 7 }
for _, right in ipairs({ false, true }) do
  case("searchsorted", steps, float64.of { { 0, 3 }, { 7, 9 }, { NAN, -INF } }, { right = right })
  case("searchsorted", int64.of { { 1, 3, 5 }, { 2, 4, 4 } }, int64.of { { 3, 6 }, { 4, 0 } }, { right = right })
  case("bucketize", int64.of { { 0, 3 }, { 7, 9 } }, steps, { right = right, out_int32 = right })
end
case("searchsorted", float32.of { 0.1, 0.2 }, 0.1)
case("searchsorted", int64.of { 1, 2 }, 1.5)
case("searchsorted", int64.of { 1 << 60, (1 << 60) + 1 }, (1 << 60) + 1)
case("searchsorted", int64.of { 5, 1, 3 }, int64.of { 3, 4 }, { side = "right", sorter = int64.of { 1, 2, 0 } })
case("searchsorted", float64 { 0 }, float64 { 2 })
case("searchsorted", steps, float64 { 0 })
case("searchsorted", steps, 3, { side = "left", right = true })
case("searchsorted", float64 { 2, 1 }, float64 { 3, 1 })
case("bucketize", 3, steps)
case("bucketize", float64 { 2, 1 }, float64 { 2, 1 })

case("isin", int64 { 3, 4 }, int64 { 2, 5 })
case("isin", int64 { 6 }, int64 { 9 }, { invert = true })
case("isin", float64.of { 1, NAN, INF, 2, 0 }, float64.of { NAN, 2, NAN, NAN, INF, NAN, NAN, 1 })
case("isin", int64.of { 1, 2 }, float32.of { 1.5, 2 })
case("isin", int64.of { 1, 2 }, 2)
case("isin", 2, int64.of { 1, 2 })
case("isin", int64 { 2 }, int64 { 0 }, { invert = true })

for _, op in ipairs({ "unique", "unique_consecutive" }) do
  local both = { return_inverse = true, return_counts = true }
  case(op, int64({ 2, 5 }, 0, 3))
  case(op, int64({ 2, 5 }, 0, 3), both)
  case(op, input.bool { 6 }, { return_counts = true })
  case(op, float64.of { 2, 2, -1, INF, 2 }:constant(), { return_inverse = true })
  case(op, int64.of(4), both)
  case(op, int64 { 0 }, both)
  for dim = 1, 2 do
    case(op, int64({ 6, 3 }, 0, 1), { dim = dim, return_inverse = true, return_counts = true })
  end
end

case("bincount", int64({ 9 }, 0, 4))
case("bincount", input.uint8 { 4 }, { minlength = 12 })
case("bincount", int64({ 6 }, 0, 2), float32 { 6 }:constant())
case("bincount", int64({ 6 }, 0, 2), int64 { 6 })
case("bincount", int64 { 0 }, { minlength = 2 })
case("bincount", int64.of { 1, -1 })
case("bincount", int64({ 2, 2 }, 0, 2))

case("histc", float64 { 4, 5 }:constant(), 4)
case("histc", float64.of { 0, 1, 2, 3, 3, -1, 4, NAN, INF }:constant(), 3, 0, 3)
case("histc", float32.of { 2, 2 }:constant(), 3)
case("histc", float64 { 0 }:constant(), 2)
case("histc", float64.of { 1, INF }:constant(), 2)
case("histc", float64 { 2 }:constant(), 0)
case("histc", float64 { 2 }:constant(), 2, 1, 0)

local holed = float64.of { { 3, NAN, 1, 2 }, { 4, 2, 5, 1 } }
for _, op in ipairs({ "median", "nanmedian" }) do
  case(op, float64 { 2, 3 })
  case(op, float64 { 4, 3 }, 1)
  case(op, float64 { 2, 5 }, -1, true)
  case(op, float64.of { 2, 1, 2, 3, 2 })
  case(op, holed)
  case(op, holed, 2)
  case(op, int64.of { 2, 1, 2, 2, 3 }, 1)
  case(op, int64 { 6 })
  case(op, float64 {}, 1)
  case(op, float64 { 0 }:constant())
  case(op, float64 { 2, 0 }, 2)
end

for _, op in ipairs({ "quantile", "nanquantile" }) do
  for _, how in ipairs({ "linear", "lower", "higher", "nearest", "midpoint" }) do
    case(op, float64 { 2, 6 }, float64.of { 0, 0.25, 0.5, 1 }:constant(), 2, { interpolation = how })
  end
  case(op, float64 { 2, 3 }, 0.3)
  case(op, float64 { 3, 2 }, float64({ 2 }, 0, 1), 1, true)
  case(op, float64 { 3, 2 }, 0.75, { keepdim = true })
  case(op, holed, 0.4, 2)
  case(op, float64 {}, 0.5)
  case(op, float64 { 2 }, 1.5)
  case(op, float64 { 0 }, 0.5)
  case(op, int64 { 2 }, 0.5)
end

return cases
