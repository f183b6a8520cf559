local input = require("ops.harness.input")
local cases, case, program = require("ops.harness.family").new()
local bfloat16, float32, float64, int64 = input.bfloat16, input.float32, input.float64, input.int64
local inf, nan = math.huge, 0 / 0

-- Below 10, PyTorch's derivative of digamma has only nine digits. special_spec.lua checks ours there.
local DOMAINS = {
  acosh = { 1.1, 4 },
  atanh = { -0.9, 0.9 },
  digamma = { 10, 30 },
  erfinv = { -0.99, 0.99 },
  logit = { 0.05, 0.95 },
}
for name in ("asinh acosh atanh erfc erfinv lgamma digamma exp2 deg2rad rad2deg frac logit sinc"):gmatch("%S+") do
  local low, high = table.unpack(DOMAINS[name] or { -3, 3 })
  case(name, float64({ 2, 3 }, low, high))
  case(name, float32({ 3 }, low, high))
  case(name, bfloat16({ 3 }, low, high):constant())
  case(name, float64.of { 0, 1, -1, inf, -inf, nan }:constant())
  if name ~= "frac" then
    case(name, int64({ 3 }, 1, 5))
  end
end
case("erfinv", float64.of { 1e-300, 1e-9, 2e-4, 0.5, 1 - 1e-6, 1 - 2 ^ -53, 1.5 }:constant())
case("erfc", float64.of { 5, 20 })
case("digamma", float64.of { 1e-6, 0.7, -2.4, 15.9, 1e8, -1e6 - 0.25, -3 }:constant())
case("sinc", float64.of { 0, 0.5 })
case("logit", float64({ 8 }, -0.2, 1.2), 0.1)
for _, order in ipairs({ 0, 1, 2, 5, -1 }) do
  case("polygamma", order, float64({ 4 }, 10, 30))
end
case("polygamma", 2, float64.of { -0.3, -7.6 })

for _, name in ipairs({ "signbit", "isposinf", "isneginf" }) do
  case(name, float32.of { -1, -0.0, 0, 2, inf, -inf }:constant())
  case(name, int64 { 4 })
end

for name in ("hypot copysign logaddexp xlogy fmod fmax fmin float_power ldexp"):gmatch("%S+") do
  case(name, float64({ 2, 3 }, 0.2, 2), float64({ 3 }, 0.3, 1))
  case(name, float32({ 2 }, 0.2, 2), float64({ 2, 1 }, 0.3, 1))
  case(name, float64.of { { 0 }, { -2 }, { inf }, { -inf }, { nan } }:constant(),
    float64.of { 0, -3, inf, -inf, name == "copysign" and -0.0 or nan }:constant())
  case(name, float64 { 2 }, float64 { 3 })
end
case("copysign", float64 { 4 }, -1)
case("logaddexp", float64.of { 1000, -1000, 3 }, float64.of { 999, -1001, -inf })
case("xlogy", float64.of { 0, 0, 2 }, float64.of { 0.5, 2, 3 })
case("fmod", int64 { 6 }, -4)
case("fmod", int64 { 2 }, 0)
case("fmod", int64 { 2 }, int64.of { 3, 0 })
case("fmax", float64.of { 1, nan, 2, nan }, float64.of { 1, 3, nan, nan })
case("fmin", int64 { 4 }, int64 { 4 })
case("float_power", int64({ 3 }, 1, 5), -2)
case("ldexp", float32.of { 2 ^ -100 }:constant(), int64.of { 120 })
case("heaviside", float32.of { -1, 0, 2, nan }:constant(), float32.of { 0.5 }:constant())
case("heaviside", int64.of { -1, 0, 2 }, int64.of { 7 })

program("return lk.special.ndtr(x)", "return torch.special.ndtr(x)", float64 { 4 })
program("return lk.special.ndtr(x)", "return torch.special.ndtr(x)", int64({ 2 }, -1, 1))
program("return lk.special.entr(x)", "return torch.special.entr(x)", float64({ 4 }, 0.1, 2))
program("return lk.special.entr(x)", "return torch.special.entr(x)", float32.of { -1, 0, nan }:constant())
program("return lk.special.expit(x), lk.special.gammaln(x)", "return torch.special.expit(x), torch.special.gammaln(x)",
  float64({ 2 }, 1, 3))

return cases
