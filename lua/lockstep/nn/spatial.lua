--- The layers for images. Those without parameters keep their settings as fields and call one op.
local check = require("lockstep.check")
local ops = require("lockstep.ops")
local plain_layer = require("lockstep.nn.plain_layer")
local sizes = require("lockstep.nn.sizes")

--- Printing leaves out their many defaults.
---@param name string
---@param settings lk.Setting[]
---@param forward fun(self: lk.Module, x: lk.Tensor): lk.Tensor, lk.Tensor?
---@return lk.Module
local function layer(name, settings, forward)
  local Layer = plain_layer(name, settings, forward)

  function Layer:extra_repr()
    return sizes.show_settings(self, settings)
  end

  return Layer
end

local kernel_size = { "kernel_size", sizes.positive, required = true }
local stride = { "stride", sizes.positive }
local padding = { "padding", sizes.count, default = 0 }
local dilation = { "dilation", sizes.positive, default = 1 }
local ceil_mode = { "ceil_mode", check.boolean, default = false }
local return_indices = { "return_indices", check.boolean, default = false }
local output_size = { "output_size", sizes.output, required = true }

---@class lk.Layers
local layers = {}

local maximum = { kernel_size, stride, padding, dilation, return_indices, ceil_mode }
--- The greatest value of each window. The stride is the kernel's size unless it is given.
---@usage nn.MaxPool2d(kernel_size, { stride, padding = 0, dilation = 1, return_indices, ceil_mode })
layers.MaxPool2d = layer("MaxPool2d", maximum, function(self, x)
  return ops.max_pool2d(x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode,
    self.return_indices)
end)

local average = {
  kernel_size, stride, padding, ceil_mode,
  { "count_include_pad", check.boolean, default = true },
  { "divisor_override", check.integer },
}
--- The mean of each window. The stride is the kernel's size unless it is given.
---@usage nn.AvgPool2d(kernel_size, { stride, padding = 0, ceil_mode, count_include_pad = true, divisor_override })
layers.AvgPool2d = layer("AvgPool2d", average, function(self, x)
  return ops.avg_pool2d(x, self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad,
    self.divisor_override)
end)

--- The greatest value of each window, with windows that give this size.
---@usage nn.AdaptiveMaxPool2d(output_size, { return_indices })
layers.AdaptiveMaxPool2d = layer("AdaptiveMaxPool2d", { output_size, return_indices }, function(self, x)
  return ops.adaptive_max_pool2d(x, self.output_size, self.return_indices)
end)

--- The mean of each window, with windows that give this size.
---@usage nn.AdaptiveAvgPool2d(output_size)
layers.AdaptiveAvgPool2d = layer("AdaptiveAvgPool2d", { output_size }, function(self, x)
  return ops.adaptive_avg_pool2d(x, self.output_size)
end)

local dropout = { { "p", check.probability, default = 0.5 }, { "inplace", check.boolean } }
--- Dropout of whole channels.
---@usage nn.Dropout2d(p = 0.5, inplace)
layers.Dropout2d = layer("Dropout2d", dropout, function(self, x)
  return ops.dropout2d(x, self.p, self.training)
end)

return layers
