-- Convolution along one and three axes, and transposed convolution. spatial.lua has conv2d.
local input = require("ops.harness.input")
local cases, case, program = require("ops.harness.family").new()
local float64 = input.float64

case("conv1d", float64 { 2, 4, 7 }, float64 { 6, 2, 3 }, float64 { 6 }, 2, 1, 2, 2)
case("conv1d", float64 { 2, 5 }, float64 { 3, 2, 2 }, float64 { 3 })
for _, options in ipairs({
  { padding = "same" }, { padding = "same", dilation = 3 }, { padding = "valid" }, { stride = { 3 }, padding = { 4 } },
  { stride = { 1, 1 } }, { dilation = 5 }, { padding = -1 },
}) do
  case("conv1d", float64 { 1, 2, 5 }, float64 { 2, 2, 2 }, options)
end
case("conv1d", float64 { 0, 2, 5 }, float64 { 2, 2, 2 }, float64 { 2 })
case("conv1d", float64 { 1, 2, 5, 5 }, float64 { 2, 2, 2 })

case("conv3d", float64 { 2, 2, 3, 4, 3 }, float64 { 3, 2, 2, 3, 1 }, float64 { 3 })
case("conv3d", float64 { 2, 3, 2, 4 }, float64 { 2, 2, 2, 1, 2 }, float64 { 2 })
case("conv3d", float64 { 1, 4, 4, 3, 3 }, float64 { 4, 2, 2, 2, 3 }, float64 { 4 }, { 2, 1, 3 }, { 1, 0, 2 },
  { 2, 1, 1 }, 2)
for _, options in ipairs({
  { padding = "same" }, { stride = 2, padding = 1 }, { stride = { 1, 2 } }, { dilation = 3 },
}) do
  case("conv3d", float64 { 1, 2, 3, 2, 3 }, float64 { 2, 2, 2, 2, 3 }, options)
end
case("conv3d", float64 { 1, 2, 3, 3, 3 }, float64 { 2, 2, 2, 2 })

case("conv_transpose1d", float64 { 2, 4, 3 }, float64 { 4, 3, 3 }, float64 { 6 }, 2, 1, 1, 2, 2)
case("conv_transpose1d", float64 { 2, 4 }, float64 { 2, 3, 2 }, float64 { 3 })
case("conv_transpose2d", float64 { 2, 2, 3, 2 }, float64 { 2, 3, 2, 3 }, float64 { 3 })
case("conv_transpose2d", float64 { 2, 2, 3 }, float64 { 2, 1, 4, 4 }, float64 { 1 }, 2, 1)
for _, options in ipairs({
  { stride = 2 }, { stride = { 3, 2 }, padding = { 1, 2 }, output_padding = { 2, 0 } },
  { groups = 2, dilation = { 1, 2 } },
  { dilation = 3, output_padding = { 2, 1 } }, { stride = 2, dilation = 3, output_padding = 2, padding = 2 },
  { stride = 4 }, { output_padding = 1 }, { stride = 2, output_padding = -1 }, { padding = 4 }, { groups = 3 },
}) do
  case("conv_transpose2d", float64 { 1, 2, 2, 3 }, float64 { 2, 2, 3, 2 }, options)
end
case("conv_transpose2d", float64 { 0, 2, 2, 2 }, float64 { 2, 3, 2, 2 }, float64 { 3 })
case("conv_transpose2d", float64 { 1, 2, 2, 2 }:constant(), float64 { 2, 3, 2, 2 })
case("conv_transpose2d", float64 { 1, 2, 2, 2 }, float64 { 2, 3, 2, 2 }:constant())
case("conv_transpose2d", float64 { 1, 3, 2, 2 }, float64 { 2, 3, 2, 2 })
case("conv_transpose2d", float64 { 1, 2, 2, 2 }, float64 { 2, 3, 2, 2 }, float64 { 2 })
case("conv_transpose3d", float64 { 2, 2, 2, 1, 3 }, float64 { 2, 2, 2, 3, 1 }, float64 { 2 })
case("conv_transpose3d", float64 { 1, 4, 2, 2, 2 }, float64 { 4, 2, 2, 1, 2 }, float64 { 4 }, { 2, 1, 3 }, { 1, 0, 0 },
  { 1, 0, 2 }, 2, { 1, 1, 2 })

for _, dtype in ipairs({ "float32", "float16", "bfloat16" }) do
  local of = input[dtype]
  case("conv1d", of { 2, 2, 4 }, of { 2, 2, 2 }, of { 2 })
  case("conv3d", of { 1, 2, 2, 2, 3 }, of { 2, 2, 2, 1, 2 }, of { 2 })
  case("conv_transpose2d", of { 2, 2, 2, 2 }, of { 2, 2, 2, 2 }, of { 2 }, 2)
end

--- Builds a layer whose weights are cut from y, and calls it.
local function layer(lua, python, x, weights, lua_call, python_call)
  program(("return require('ops.harness.modules')(y, %s)(%s)"):format(lua, lua_call or "x"),
    ("return with_weights(y, %s)(%s)"):format(python or lua, python_call or "x"), float64(x), float64 { weights })
end

layer("'Conv1d', 2, 4, 3, 2, 1, 2, 2", nil, { 2, 2, 6 }, 16)
layer("'Conv1d', 1, 2, { 2 }, { padding = 'same', padding_mode = 'reflect' }",
  "'Conv1d', 1, 2, (2,), padding='same', padding_mode='reflect'", { 1, 1, 4 }, 6)
layer("'Conv3d', 1, 2, { 2, 1, 2 }, { padding = { 1, 0, 2 }, padding_mode = 'circular' }",
  "'Conv3d', 1, 2, (2, 1, 2), padding=(1, 0, 2), padding_mode='circular'", { 1, 1, 2, 2, 3 }, 10)
layer("'ConvTranspose1d', 2, 4, 3, 2, 1, 1, 2, false, 2", "'ConvTranspose1d', 2, 4, 3, 2, 1, 1, 2, False, 2",
  { 1, 2, 3 }, 12)
layer("'ConvTranspose3d', 2, 1, 2, 2", nil, { 1, 2, 1, 2, 2 }, 17)
for _, size in ipairs({ "5, 6", "1, 2, 6, 5", "7, 5", "5" }) do
  layer("'ConvTranspose2d', 1, 2, 3, 2", nil, { 1, 1, 2, 2 }, 20, ("x, { %s }"):format(size), ("x, [%s]"):format(size))
end
layer("'ConvTranspose2d', 1, 2, 3, 2", nil, { 1, 1, 2, 2 }, 20,
  "x, { output_size = { 6, 6 } }", "x, output_size=[6, 6]")
layer("'BatchNorm3d', 2", nil, { 2, 2, 1, 2, 3 }, 4)
layer("'BatchNorm3d', 2", nil, { 2, 2, 2, 3 }, 4)

return cases
