-- Interpolation, sampling at a grid, and the ops that move elements between channels and pixels.
local input = require("ops.harness.input")
local cases, case, program = require("ops.harness.family").new()
local float64 = input.float64

--- The options are written in Lua, and differ from Python's only in their brackets and booleans.
local function interpolate(x, options)
  local python = options:gsub("{", "["):gsub("}", "]"):gsub("true", "True")
  program(("return lk.nn.functional.interpolate(x, { %s })"):format(options),
    ("return F.interpolate(x, %s)"):format(python), x)
end

local SHAPES = { { 2, 2, 5 }, { 1, 2, 5, 4 }, { 1, 1, 3, 5, 4 } }
local SIZES = { "{ 8 }", "{ 3, 7 }", "{ 4, 2, 4 }" }
local LINEAR = { "linear", "bilinear", "trilinear" }
for dims, shape in ipairs(SHAPES) do
  for _, mode in ipairs({ "nearest", "nearest-exact", "area", LINEAR[dims], dims == 2 and "bicubic" or nil }) do
    for _, how in ipairs({ "size = " .. SIZES[dims], "scale_factor = 1.7", "scale_factor = 0.7" }) do
      interpolate(float64(shape), ("%s, mode = '%s'"):format(how, mode))
    end
    interpolate(float64(shape), ("size = %s, mode = '%s', align_corners = true"):format(SIZES[dims], mode))
  end
end
for _, mode in ipairs({ "bilinear", "bicubic", "lanczos" }) do
  for _, how in ipairs({ "size = { 3, 9 }", "scale_factor = { 0.4, 1.6 }" }) do
    interpolate(float64 { 1, 1, 11, 4 }, ("%s, mode = '%s', antialias = true"):format(how, mode))
  end
end
for _, how in ipairs({ "size = { 2, 3 }", "size = { 2, 7 }", "scale_factor = 1.5" }) do
  interpolate(input.float32 { 1, 1, 7, 4 }:constant(), how .. ", mode = 'inter-area'")
end
interpolate(float64 { 1, 1, 5, 4 }, "scale_factor = 1.7, mode = 'bilinear', recompute_scale_factor = true")
interpolate(float64 { 1, 1, 5, 4 }, "size = 1, mode = 'bicubic', align_corners = true")
interpolate(float64 { 1, 1, 5, 4 }, "size = { 5, 4 }")
interpolate(float64 { 1, 1, 5, 4 }, "scale_factor = { 1.1, 2.1 }")
interpolate(float64 { 0, 1, 2, 2 }, "scale_factor = 2")
interpolate(input.uint8({ 1, 1, 2, 3 }, 0, 255), "scale_factor = 2")
interpolate(input.bfloat16 { 1, 1, 2, 3 }, "scale_factor = 2, mode = 'bilinear'")
interpolate(float64 { 1, 1, 5, 4 }, "size = 2, scale_factor = 2")
interpolate(float64 { 1, 1, 5, 4 }, "size = { 2, 2, 2 }")
interpolate(float64 { 1, 1, 5, 4 }, "scale_factor = 0.1")
interpolate(float64 { 1, 1, 5, 4 }, "size = 2, antialias = true")
interpolate(float64 { 1, 1, 5, 4 }, "size = 2, mode = 'lanczos'")
for _, name in ipairs({ "upsample", "upsample_nearest", "upsample_bilinear" }) do
  program(("return lk.nn.functional.%s(x, 5)"):format(name), ("return F.%s(x, 5)"):format(name), float64 { 1, 1, 2, 3 })
end
case("resample", float64 { 3, 2 }, 1, 5):in_python("return F.interpolate(x.T[None], 5, mode='linear')[0].T")

for _, padding_mode in ipairs({ "zeros", "border", "reflection" }) do
  for _, align_corners in ipairs({ false, true }) do
    for _, mode in ipairs({ "bilinear", "nearest", "bicubic" }) do
      case("grid_sample", float64 { 2, 2, 3, 4 }, float64({ 2, 2, 3, 2 }, -1.9, 1.9), mode, padding_mode, align_corners)
    end
    case("grid_sample", float64 { 1, 2, 2, 1, 4 }, float64({ 1, 2, 1, 3, 3 }, -1.5, 1.5), "bilinear", padding_mode,
      align_corners)
  end
end
case("grid_sample", float64 { 1, 1, 3, 4 }, float64({ 1, 2, 3, 2 }, -9, 9), { padding_mode = "reflection" })
case("grid_sample", float64 { 1, 1, 3, 3 }, float64.of { { { { -1, 1 }, { 0, 0 }, { 1, -1 } } } },
  { padding_mode = "border", align_corners = true })
case("grid_sample", float64 { 0, 1, 3, 3 }, float64 { 0, 2, 2, 2 })
case("grid_sample", float64 { 1, 1, 3, 3 }, float64 { 2, 2, 2, 2 })
case("grid_sample", float64 { 1, 1, 3, 3 }, float64 { 1, 2, 2, 2 }, "cubic")
for _, align_corners in ipairs({ false, true }) do
  case("affine_grid", float64 { 2, 2, 3 }, { 2, 1, 3, 4 }, align_corners)
  case("affine_grid", float64 { 1, 3, 4 }, { 1, 2, 2, 1, 3 }, align_corners)
end
case("affine_grid", float64 { 2, 3, 3 }, { 2, 1, 3, 4 })

case("pixel_shuffle", float64 { 2, 8, 2, 1 }, 2)
case("pixel_shuffle", input.int64 { 9, 1, 2 }, 3)
case("pixel_shuffle", float64 { 6, 2, 2 }, 2)
case("pixel_unshuffle", float64 { 2, 1, 2, 4, 2 }, 2)
case("pixel_unshuffle", float64 { 1, 3, 2 }, 2)
case("channel_shuffle", float64 { 2, 6, 2 }, 3)
case("channel_shuffle", float64 { 2, 6, 2 }, 4)

case("im2col", float64 { 2, 2, 3, 4 }, 2):in_python("return F.unfold(x, y)")
case("im2col", float64 { 1, 3, 5 }, 4):in_python("return F.unfold(x, y)")
program("return lk.nn.functional.unfold(x, { 2, 3 }, { 2, 1 }, 1, { 1, 2 })",
  "return F.unfold(x, (2, 3), (2, 1), 1, (1, 2))", float64 { 2, 4, 5 })
case("fold", float64 { 2, 4, 6 }, { 3, 4 }, 2)
case("fold", float64 { 6, 12 }, { 4, 5 }, { 2, 3 }, { 2, 1 }, 1, { 1, 2 })
case("fold", float64 { 4, 5 }, { 3, 4 }, 2)

return cases
