--- Defines the layers that resize, pad or rearrange their input.
local F = require("lockstep.nn.functional")
local check = require("lockstep.check")
local errors = require("lockstep.errors")
local layer = require("lockstep.nn.function_layer")
local ops = require("lockstep.ops")
local sizes_kind = require("lockstep.nn.sizes_kind")

local size = { "size", sizes_kind(nil, check.positive_integer) }
local scale_factor = { "scale_factor", sizes_kind(nil, check.positive) }
local pair = sizes_kind(2, check.positive_integer)
local patches = {
  { "kernel_size", pair, required = true },
  { "dilation", pair, default = 1 },
  { "padding", sizes_kind(2, check.count), default = 0 },
  { "stride", pair, default = 1 },
}

---@class lk.Layers
local layers = {}

--- Calls F.interpolate.
---@usage nn.Upsample(size, { scale_factor, mode = "nearest", align_corners, recompute_scale_factor, antialias })
layers.Upsample = layer("Upsample", F.interpolate, {
  size,
  scale_factor,
  { "mode", check.string, default = "nearest" },
  { "align_corners", check.boolean },
  { "recompute_scale_factor", check.boolean },
  { "antialias", check.boolean },
})
--- Calls F.upsample_nearest.
---@usage nn.UpsamplingNearest2d(size, { scale_factor })
layers.UpsamplingNearest2d = layer("UpsamplingNearest2d", F.upsample_nearest, { size, scale_factor })
--- Calls F.upsample_bilinear.
---@usage nn.UpsamplingBilinear2d(size, { scale_factor })
layers.UpsamplingBilinear2d = layer("UpsamplingBilinear2d", F.upsample_bilinear, { size, scale_factor })

--- Calls F.pixel_shuffle.
---@usage nn.PixelShuffle(upscale_factor)
layers.PixelShuffle = layer("PixelShuffle", F.pixel_shuffle,
  { { "upscale_factor", check.positive_integer, required = true } })
--- Calls F.pixel_unshuffle.
---@usage nn.PixelUnshuffle(downscale_factor)
layers.PixelUnshuffle = layer("PixelUnshuffle", F.pixel_unshuffle,
  { { "downscale_factor", check.positive_integer, required = true } })
--- Calls F.channel_shuffle.
---@usage nn.ChannelShuffle(groups)
layers.ChannelShuffle = layer("ChannelShuffle", F.channel_shuffle,
  { { "groups", check.positive_integer, required = true } })
--- Calls F.unfold.
---@usage nn.Unfold(kernel_size, { dilation = 1, padding = 0, stride = 1 })
layers.Unfold = layer("Unfold", F.unfold, patches)
--- Calls F.fold.
---@usage nn.Fold(output_size, kernel_size, { dilation = 1, padding = 0, stride = 1 })
layers.Fold = layer("Fold", F.fold, { { "output_size", pair, required = true }, table.unpack(patches) })

--- Splits one dimension into several.
---@usage nn.Unflatten(dim, unflattened_size)
layers.Unflatten = layer("Unflatten", function(x, given)
  return ops.unflatten(x, given.dim, given.unflattened_size)
end, { { "dim", check.integer, required = true }, { "unflattened_size", check.list, required = true } })

local PAD_MODES = { Reflection = "reflect", Replication = "replicate", Circular = "circular" }

---@param name string which gives the mode and the number of dimensions
---@return lk.Module
local function padding_layer(name)
  local kind, digit = name:match("^(%a+)Pad(%d)d$")
  local dims = tonumber(digit) --[[@as integer]]
  local value = kind == "Constant" and { "value", check.range("a number", -math.huge, math.huge), required = true }
  return layer(name, function(x, given)
    if check.argument(name, "the input", x, check.tensor):dim() < dims then
      errors.raise(name, "expected at least %d dimensions, got shape [%s]", dims, table.concat(x.shape, ", "))
    end
    local amounts = {}
    for i = 1, 2 * dims do
      amounts[i] = type(given.padding) == "table" and given.padding[i] or given.padding
    end
    return ops.pad(x, amounts, PAD_MODES[kind] or "constant", given.value)
  end, { { "padding", sizes_kind(2 * dims, check.integer), required = true }, value or nil })
end

--- Pads the last dimension with zeros.
---@usage nn.ZeroPad1d(padding)
layers.ZeroPad1d = padding_layer("ZeroPad1d")
--- Pads the last two dimensions with zeros.
---@usage nn.ZeroPad2d(padding)
layers.ZeroPad2d = padding_layer("ZeroPad2d")
--- Pads the last three dimensions with zeros.
---@usage nn.ZeroPad3d(padding)
layers.ZeroPad3d = padding_layer("ZeroPad3d")
--- Pads the last dimension with a value.
---@usage nn.ConstantPad1d(padding, value)
layers.ConstantPad1d = padding_layer("ConstantPad1d")
--- Pads the last two dimensions with a value.
---@usage nn.ConstantPad2d(padding, value)
layers.ConstantPad2d = padding_layer("ConstantPad2d")
--- Pads the last three dimensions with a value.
---@usage nn.ConstantPad3d(padding, value)
layers.ConstantPad3d = padding_layer("ConstantPad3d")
--- Pads the last dimension with a mirror image.
---@usage nn.ReflectionPad1d(padding)
layers.ReflectionPad1d = padding_layer("ReflectionPad1d")
--- Pads the last two dimensions with a mirror image.
---@usage nn.ReflectionPad2d(padding)
layers.ReflectionPad2d = padding_layer("ReflectionPad2d")
--- Pads the last three dimensions with a mirror image.
---@usage nn.ReflectionPad3d(padding)
layers.ReflectionPad3d = padding_layer("ReflectionPad3d")
--- Pads the last dimension with copies of the edge.
---@usage nn.ReplicationPad1d(padding)
layers.ReplicationPad1d = padding_layer("ReplicationPad1d")
--- Pads the last two dimensions with copies of the edge.
---@usage nn.ReplicationPad2d(padding)
layers.ReplicationPad2d = padding_layer("ReplicationPad2d")
--- Pads the last three dimensions with copies of the edge.
---@usage nn.ReplicationPad3d(padding)
layers.ReplicationPad3d = padding_layer("ReplicationPad3d")
--- Pads the last dimension by wrapping around.
---@usage nn.CircularPad1d(padding)
layers.CircularPad1d = padding_layer("CircularPad1d")
--- Pads the last two dimensions by wrapping around.
---@usage nn.CircularPad2d(padding)
layers.CircularPad2d = padding_layer("CircularPad2d")
--- Pads the last three dimensions by wrapping around.
---@usage nn.CircularPad3d(padding)
layers.CircularPad3d = padding_layer("CircularPad3d")

return layers
