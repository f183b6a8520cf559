--- Defines the convolutions along one, two and three axes, and their transposes.
local Module = require("lockstep.nn.module")
local check = require("lockstep.check")
local errors = require("lockstep.errors")
local ops = require("lockstep.ops")
local read_settings = require("lockstep.settings")
local sizes = require("lockstep.nn.sizes")
local uniform_parameter = require("lockstep.nn.uniform_parameter")

local RULE = check.one_of("same", "valid")

---@param axes integer
---@param transposed boolean
---@return lk.Setting[] settings in PyTorch's order
local function settings_for(axes, transposed)
  local positive, count = sizes.kind(check.positive_integer, axes), sizes.kind(check.count, axes)
  local padding = check.kind(count.description .. ', or "same" or "valid"', function(value)
    return RULE.accepts(value) or count.accepts(value)
  end)
  local modes = transposed and check.one_of("zeros") or check.one_of("zeros", "reflect", "replicate", "circular")
  local dilation = { "dilation", positive, default = 1 }
  local settings = {
    { "in_channels", check.positive_integer, required = true },
    { "out_channels", check.positive_integer, required = true },
    { "kernel_size", positive, required = true },
    { "stride", positive, default = 1 },
    { "padding", transposed and count or padding, default = 0 },
    transposed and { "output_padding", count, default = 0 } or dilation,
    { "groups", check.positive_integer, default = 1 },
    { "bias", check.boolean, default = true },
    { "padding_mode", modes, default = "zeros" },
    { "device", check.string },
    { "dtype", check.string },
  }
  if transposed then
    table.insert(settings, 9, dilation)
  end
  return settings
end

---@class lk.Convolution: lk.Module
---@overload fun(...: any): any
local Convolution = Module:extend("Convolution")

---@param ... any PyTorch's arguments, in order or in a last table
function Convolution:init(...)
  local given = read_settings(self.class_name, self.settings, ...)
  for _, name in ipairs({ "in_channels", "out_channels" }) do
    if given[name] % given.groups ~= 0 then
      errors.raise(self.class_name, "%s must be a multiple of groups, got %d and %d", name, given[name], given.groups)
    end
    self[name] = math.tointeger(given[name])
  end
  self.groups, self.padding_mode = math.tointeger(given.groups), given.padding_mode
  for _, name in ipairs({ "kernel_size", "stride", "padding", "dilation", "output_padding" }) do
    self[name] = RULE.accepts(given[name]) and given[name] or sizes.each(given[name] or 0, self.axes)
  end
  if self.padding == "same" and math.max(table.unpack(self.stride)) > 1 then
    errors.raise(self.class_name, 'padding = "same" needs a stride of 1, got %s', sizes.show(given.stride))
  end

  local first, second = self.out_channels, self.in_channels
  if self.transposed then
    first, second = second, first
  end
  local shape, fan = { first, second // self.groups, table.unpack(self.kernel_size) }, 1
  for dim = 2, #shape do
    fan = fan * shape[dim]
  end
  self.weight = uniform_parameter(shape, fan, given)
  self.bias = given.bias and uniform_parameter({ self.out_channels }, fan, given) or nil
end

--- Returns the padding as F.pad takes it, from the last axis to the first.
---@param layer lk.Convolution
---@return integer[]
local function margins(layer)
  local list = {}
  for axis = layer.axes, 1, -1 do
    local total = layer.padding == "same" and (layer.kernel_size[axis] - 1) * layer.dilation[axis]
      or layer.padding == "valid" and 0 or 2 * layer.padding[axis]
    list[#list + 1], list[#list + 2] = total // 2, (total + 1) // 2
  end
  return list
end

---@param x lk.Tensor
---@return lk.Tensor
function Convolution:forward(x)
  local padding = self.padding
  if self.padding_mode ~= "zeros" then
    x, padding = ops.pad(x, margins(self), self.padding_mode), "valid"
  end
  return self.convolve(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)
end

---@return string
function Convolution:extra_repr()
  local shown = { table.unpack(self.settings, 3, 7) }
  shown[#shown + 1] = self.transposed and self.settings[9] or nil
  local bias = self.bias and "" or ", bias = false"
  local mode = self.padding_mode == "zeros" and "" or ", padding_mode = " .. self.padding_mode
  return ("%d, %d, %s%s"):format(self.in_channels, self.out_channels, sizes.show_settings(self, shown), mode) .. bias
end

local Transposed = Convolution:extend("TransposedConvolution")
Transposed.transposed = true

--- Returns the output_padding that gives the result a size.
---@param layer lk.Convolution
---@param x lk.Tensor
---@param size integer[] of the axes, or a whole shape
---@return integer[]
local function padding_for(layer, x, size)
  local name, axes, padding = layer.class_name, layer.axes, {}
  check.argument(name, "the input", x, check.tensor)
  if #check.argument(name, "output_size", size, check.list) ~= axes and #size ~= x:dim() or #size < axes then
    errors.raise(name, "output_size must have %d sizes or be a whole shape, got %d", axes, #size)
  end
  for axis = 1, axes do
    local wanted = check.argument(name, "each of output_size", size[#size - axes + axis], check.positive_integer)
    local least = (x:size(axis - axes - 1) - 1) * layer.stride[axis] - 2 * layer.padding[axis]
      + (layer.kernel_size[axis] - 1) * layer.dilation[axis] + 1
    padding[axis] = wanted - least
    if padding[axis] < 0 or padding[axis] >= layer.stride[axis] then
      errors.raise(name, "along axis %d, an input of shape [%s] can give a size from %d to %d, but output_size has %d",
        axis, table.concat(x.shape, ", "), least, least + layer.stride[axis] - 1, wanted)
    end
  end
  return padding
end

---@param x lk.Tensor
---@param output_size? integer[]|{ output_size?: integer[] } chooses among the sizes that a stride allows
---@return lk.Tensor
function Transposed:forward(x, output_size)
  local size = read_settings(self.class_name, { { "output_size", check.list } }, output_size).output_size
  return self.convolve(x, self.weight, self.bias, self.stride, self.padding,
    size and padding_for(self, x, size) or self.output_padding, self.groups, self.dilation)
end

---@class lk.Layers
local layers = {}

--- Slides filters over sequences of shape [batch, channels, length]. padding may also be "same" or "valid".
--- padding_mode may also be "reflect", "replicate" or "circular".
---@usage nn.Conv1d(in_channels, out_channels, kernel_size, { stride = 1, padding = 0, dilation = 1, groups = 1,
---  bias = true, padding_mode = "zeros", device, dtype })
layers.Conv1d = Convolution:extend("Conv1d")

--- Slides filters over images. Each size is a number or a pair, and padding may also be "same" or "valid".
--- padding_mode may also be "reflect", "replicate" or "circular".
---@usage nn.Conv2d(in_channels, out_channels, kernel_size, { stride = 1, padding = 0, dilation = 1, groups = 1,
---  bias = true, padding_mode = "zeros", device, dtype })
layers.Conv2d = Convolution:extend("Conv2d")

--- Conv2d for volumes of shape [batch, channels, depth, height, width]. Each size is one number or three.
---@usage nn.Conv3d(in_channels, out_channels, kernel_size, { stride = 1, padding = 0, dilation = 1, groups = 1,
---  bias = true, padding_mode = "zeros", device, dtype })
layers.Conv3d = Convolution:extend("Conv3d")

--- The transpose of Conv1d, which a stride makes longer. A call may give the result's size after the input.
---@usage nn.ConvTranspose1d(in_channels, out_channels, kernel_size, { stride = 1, padding = 0, output_padding = 0,
---  groups = 1, bias = true, dilation = 1, padding_mode = "zeros", device, dtype })
layers.ConvTranspose1d = Transposed:extend("ConvTranspose1d")

--- The transpose of Conv2d, which a stride makes larger. A call may give the result's size after the input.
---@usage nn.ConvTranspose2d(in_channels, out_channels, kernel_size, { stride = 1, padding = 0, output_padding = 0,
---  groups = 1, bias = true, dilation = 1, padding_mode = "zeros", device, dtype })
layers.ConvTranspose2d = Transposed:extend("ConvTranspose2d")

--- The transpose of Conv3d, which a stride makes larger. A call may give the result's size after the input.
---@usage nn.ConvTranspose3d(in_channels, out_channels, kernel_size, { stride = 1, padding = 0, output_padding = 0,
---  groups = 1, bias = true, dilation = 1, padding_mode = "zeros", device, dtype })
layers.ConvTranspose3d = Transposed:extend("ConvTranspose3d")

for name, class in next, layers do
  class.axes = math.tointeger(name:match("%d"))
  class.settings = settings_for(class.axes, class.transposed)
  class.convolve = ops[(class.transposed and "conv_transpose%dd" or "conv%dd"):format(class.axes)]
end

return layers
