-- Convolution and pooling.
local input = require("ops.harness.input")
local lk = require("lockstep")
local cases, case, program = require("ops.harness.family").new()
local float64 = input.float64

case("conv2d", float64 { 2, 2, 4, 5 }, float64 { 3, 2, 3, 2 }, float64 { 3 })
case("conv2d", float64 { 2, 4, 3 }, float64 { 2, 2, 2, 2 }, float64 { 2 }, 2, 1, { 1, 2 })
for _, options in ipairs({
  { stride = 2 }, { stride = { 3, 1 }, padding = { 1, 2 } }, { dilation = { 2, 1 }, padding = 1 }, { padding = 4 },
  { stride = 7 }, { padding = "valid" }, { padding = "same" }, { padding = "same", dilation = { 3, 2 } },
  { padding = "same", stride = 2 }, { padding = "full" }, { padding = -1 }, { stride = 0 }, { dilation = 0 },
  { dilation = 3 }, { groups = 2 }, { groups = 0 }, { stride = { 1, 1, 1 } },
}) do
  case("conv2d", float64 { 1, 2, 5, 4 }, float64 { 2, 2, 3, 2 }, options)
end
case("conv2d", float64 { 2, 4, 3, 3 }, float64 { 6, 2, 2, 2 }, float64 { 6 }, { groups = 2, padding = 1 })
case("conv2d", float64 { 1, 3, 4, 4 }, float64 { 6, 1, 2, 2 }, { groups = 3, padding = "same" })
case("conv2d", float64 { 2, 3, 3, 3 }, float64 { 2, 3, 1, 1 }, { stride = 2 })
case("conv2d", float64({ 2, 17, 6, 5 }, -0.5, 0.5), float64({ 9, 17, 3, 3 }, -0.5, 0.5), float64 { 9 }, { padding = 1 })
case("conv2d", float64 { 1, 1, 3, 3 }:constant(), float64 { 2, 1, 2, 2 }, float64 { 2 }:constant())
case("conv2d", float64 { 1, 1, 3, 3 }, float64 { 2, 1, 2, 2 }:constant(), float64 { 2 })
case("conv2d", float64 { 0, 2, 3, 3 }, float64 { 2, 2, 2, 2 }, float64 { 2 })
case("conv2d", float64 { 1, 2, 0, 3 }, float64 { 2, 2, 1, 1 })
case("conv2d", float64 { 1, 2, 3, 3 }, float64 { 2, 3, 2, 2 })
case("conv2d", float64 { 1, 2, 3, 3 }, float64 { 2, 2, 2, 2 }, float64 { 3 })
case("conv2d", float64 { 1, 2, 3, 3 }, input.float32 { 2, 2, 2, 2 })
case("conv2d", float64 { 3, 3 }, float64 { 1, 1, 2, 2 })
for _, dtype in ipairs({ "float32", "float16", "bfloat16" }) do
  case("conv2d", input[dtype] { 2, 2, 3, 3 }, input[dtype] { 2, 2, 2, 2 }, input[dtype] { 2 })
  case("max_pool2d", input[dtype] { 1, 4, 4 }, 2)
  case("avg_pool2d", input[dtype] { 1, 4, 4 }, 2)
end
program("return require('ops.harness.modules')(y, 'Conv2d', 2, 4, { 2, 3 }, 2, { 0, 1 }, { groups = 2 })(x)",
  "return with_weights(y, 'Conv2d', 2, 4, (2, 3), 2, (0, 1), groups=2)(x)", float64 { 1, 2, 4, 4 }, float64 { 28 })
for mode, padding in lk.pairs({ circular = "1", reflect = "'same'", replicate = "'valid'" }) do
  local options = ("padding=%s, padding_mode='%s'"):format(padding, mode)
  program(("return require('ops.harness.modules')(y, 'Conv2d', 1, 1, { 2, 3 }, { %s })(x)"):format(options),
    ("return with_weights(y, 'Conv2d', 1, 1, (2, 3), %s)(x)"):format(options), float64 { 1, 1, 3, 3 }, float64 { 7 })
end
program("local conv2d = lk.nn.functional.conv2d; return conv2d(conv2d(x, y), y)", "return F.conv2d(F.conv2d(x, y), y)",
  float64 { 1, 2, 4, 4 }, float64({ 2, 2, 2, 2 }, -1, 1))

for _, pool in ipairs({ "max_pool2d", "avg_pool2d" }) do
  case(pool, float64 { 2, 1, 4, 5 }, 2)
  case(pool, float64 { 1, 2, 19 }, 2)
  case(pool, float64 { 1, 4, 5 }, { 3, 2 }, { 1, 2 }, { 1, 0 })
  case(pool, float64 { 1, 5, 6 }, 3, 2, 1, { ceil_mode = true })
  case(pool, float64 { 1, 5, 3 }, 2, { ceil_mode = true })
  case(pool, float64 { 1, 3, 5 }, 2, 2, 1, { ceil_mode = true })
  case(pool, float64 { 1, 2, 2 }, 3, { ceil_mode = true })
  case(pool, float64 { 1, 5, 5 }, 1, 3)
  case(pool, float64 { 2, 2, 131 }, { 2, 3 }, 1, 1)
  case(pool, float64 { 0, 2, 4, 4 }, 2)
  case(pool, float64 { 1, 2, 2 }, 3)
  case(pool, float64 { 1, 4, 4 }, 2, { padding = 2 })
  case(pool, float64 { 1, 4, 4 }, 0)
  case(pool, float64 { 4, 4 }, 2)
end
case("max_pool2d", float64 { 2, 5, 6 }, 3, 1, 1, { 2, 1 }, { return_indices = true })
case("avg_pool2d", float64 { 1, 5, 6 }, 3, 2, 1, { ceil_mode = true, count_include_pad = false })
case("avg_pool2d", float64 { 1, 3, 4 }, 2, { divisor_override = 3 })
case("avg_pool2d", float64 { 1, 3, 4 }, 2, { divisor_override = 0 })

local low, nan = -math.huge, 0 / 0
for _, size in ipairs({ 2, { 2, 3 } }) do
  local ties = float64.of { { { 1, 1, low, low, low, low, 2, nan }, { 1, 1, low, low, low, low, nan, 3 } } }
  case("max_pool2d", ties, size, 2, { return_indices = true })
end

for _, size in ipairs({ 1, { 2, 3 }, { 7, 4 }, { 2, 2, 2 }, -1 }) do
  case("adaptive_avg_pool2d", float64 { 1, 2, 3, 5 }, size)
  case("adaptive_max_pool2d", float64 { 2, 3, 5 }, size, { return_indices = true })
end
case("adaptive_avg_pool2d", float64 { 1, 2, 37 }, 2)
case("adaptive_avg_pool2d", float64 { 0, 2, 3, 3 }, 2)
case("adaptive_max_pool2d", float64 { 1, 1, 3, 3 }, 2)

for _, layer in ipairs({
  { "MaxPool2d({ 2, 3 })", "MaxPool2d((2, 3))" },
  { "MaxPool2d(2, 2, 1, 2, true, true)", "MaxPool2d(2, 2, 1, 2, True, True)" },
  { "AvgPool2d(3, 2, 1, true, false)", "AvgPool2d(3, 2, 1, True, False)" },
  { "AvgPool2d(2, { divisor_override = 1 })", "AvgPool2d(2, divisor_override=1)" },
  { "AdaptiveAvgPool2d({ 2, 1 })", "AdaptiveAvgPool2d((2, 1))" },
  { "AdaptiveMaxPool2d(2, true)", "AdaptiveMaxPool2d(2, True)" },
  { "Dropout2d(1)", "Dropout2d(1)" },
  { "Dropout2d():eval()", "Dropout2d().eval()" },
}) do
  program(("return lk.nn.%s(x)"):format(layer[1]), ("return torch.nn.%s(x)"):format(layer[2]), float64 { 1, 1, 4, 5 })
end
case("dropout2d", float64 { 2, 2, 1, 2 }, 1)
case("dropout2d", float64 { 2, 2, 1, 2 }, 0.5, false)
case("dropout2d", float64 { 2, 2, 1, 2 }, 2)

case("max_pool2d", input.uint8 { 1, 3, 4 }, 2, 1, 1, { return_indices = true })
case("max_pool2d", input.int64 { 1, 1, 3, 4 }, 2, 1, 1)

return cases
