-- Which dtype comes out, for every pair that goes in, and conversions between them.
local input = require("ops.harness.input")
local cases, case = require("ops.harness.family").new()

local function vector(dtype)
  return input[dtype].of(dtype == "bool" and { 1, 0 } or input.is_floating(dtype) and { 1.5, -3 } or { 2, 7 })
end

local function scalar(dtype)
  return input[dtype].of(dtype == "bool" and 1 or input.is_floating(dtype) and 1.5 or 2)
end

for _, a in ipairs(input.DTYPES) do
  for _, b in ipairs(input.DTYPES) do
    case("mul", vector(a), vector(b))
    case("add", vector(a), scalar(b))
    case("mul", scalar(a), scalar(b))
    case("lt", vector(a), scalar(b))
    case("cat", { vector(a), vector(b) })
    case("to", vector(a), b)
  end
  for _, number in ipairs({ true, 2, 2.0, 1.5 }) do
    case("mul", vector(a), number)
    case("add", number, scalar(a))
    case("ge", vector(a), number)
    case("where", vector("bool"), vector(a), number)
  end
  case("div", vector(a), scalar("int64"))
  case("div", vector(a), 2)
  case("copy_", vector(a), scalar("float64"))
  case("fill_", vector(a), 1)
end

-- A comparison rounds a number to the tensor's dtype first.
for _, dtype in ipairs(input.FLOATS) do
  case("eq", input[dtype].of { 0.1, 0.2 }, 0.1)
  case("gt", input[dtype].of { 0.1, 0.3 }, input.float64.of(0.1))
  case("to", input.float64.of { 0 / 0, math.huge, 1e300, -1e-300, 65520, 1 / 3 }:constant(), dtype)
  case("to", input[dtype].of { 0 / 0, -0.0, 0.25, -math.huge }, "bool")
  case("to", input[dtype].of { -2.75, -0.5, 0.5, 2.75 }, "int32")
end
case("eq", input.int64.of { 16777217 }, input.float32.of { 16777216 })

for _, dtype in ipairs(input.DTYPES) do
  case("to", input.int64.of { -1, 256, 257, (1 << 32) + 5, (1 << 53) + 1 }, dtype)
end
case("to", input.float64 { 2, 3 }, { dtype = "float64" })
case("to", input.float64 { 0 }, "int32")
case("to", input.float32 { 2 }, input.float64 { 3 })
case("to", input.float64 { 2 }, input.float64 { 3 }:constant())

return cases
