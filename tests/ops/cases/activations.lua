-- The less common activations, and the dropouts where they draw nothing.
local input = require("ops.harness.input")
local cases, case, program = require("ops.harness.family").new()
local float64 = input.float64

local function wide()
  return float64({ 3, 5 }, -7, 7)
end

for _, name in ipairs({ "elu", "celu", "selu", "mish", "logsigmoid", "softsign", "hardtanh", "relu6", "hardsigmoid",
  "hardswish", "hardshrink", "softshrink", "tanhshrink", "rrelu" }) do
  local python = name == "hardsigmoid" and "return F.relu6(x + 3) / 6" or nil -- PyTorch's 1/6 is a float32
  local corners = float64.of { -800, -3, -1, -0.5, 0, 0.5, 1, 3, 6, 800 }
  for _, x in ipairs({ wide(), float64 {}, input.bfloat16 { 4 }, corners }) do
    case(name, x):in_python(python)
  end
end
for _, name in ipairs({ "elu", "selu", "mish", "hardtanh", "hardswish", "rrelu" }) do
  program(("local h = x * 1; lk.nn.functional.%s(h, { inplace = true }); return h"):format(name),
    ("h = x * 1; F.%s(h, inplace=True); return h"):format(name), wide())
end
case("elu", wide(), 0.3)
case("celu", wide(), { alpha = 2 })
case("celu", wide(), 0)
case("hardtanh", wide(), -2, 4.5)
case("hardtanh", input.int64 { 6 }, -2, 3)
case("hardtanh", wide(), 1, -1)
case("relu6", input.int32 { 6 })
case("hardshrink", wide(), 2)
case("softshrink", wide(), 2)
case("softshrink", wide(), -1)
case("threshold", wide(), 0.5, -9)
case("threshold", float64.of { 0, 0.5, 1 }, 0.5, 3)
case("threshold", input.int64 { 6 }, 1, 20)
case("rrelu", wide(), 0.25, 0.25, true)
case("rrelu", wide(), 0.5, 0.25)
case("prelu", float64 { 2, 3, 2 }, float64 { 3 })
case("prelu", float64 { 2, 3 }, float64 { 1 })
case("prelu", float64 {}, float64 {})
case("prelu", float64 { 2, 3 }, float64 { 2 })
case("glu", float64 { 3, 4 })
case("glu", float64 { 4, 3 }, 1)
case("glu", float64 { 4, 3 })
case("softmin", float64 { 3, 4 }, 1)
case("softmin", input.int64 { 4 }, 1, { dtype = "float32" })
case("gumbel_softmax", float64 { 3, 1 })
case("gumbel_softmax", float64 { 1, 3 }, 0.5, true, { dim = 1 })

for name, shape in require("lockstep").pairs({ dropout1d = { 2, 2, 3 }, dropout3d = { 2, 1, 2, 3 },
  alpha_dropout = { 4 }, feature_alpha_dropout = { 2, 3 } }) do
  case(name, float64(shape), 0.5, false)
  case(name, float64(shape), 1, true)
  case(name, float64(shape), 1.5, true)
end
case("dropout1d", float64 { 2, 2, 2, 2 })

case("bilinear", float64 { 2, 2, 3 }, float64 { 2, 2, 2 }, float64 { 4, 3, 2 }, float64 { 4 })
case("bilinear", float64 { 3 }, float64 { 2 }, float64 { 1, 3, 2 })
case("bilinear", float64 { 2, 3 }, float64 { 1, 2 }, float64 { 4, 3, 2 })

return cases
