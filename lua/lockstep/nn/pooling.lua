--- Defines the pools other than the usual ones in two dimensions, which spatial.lua has.
local Module = require("lockstep.nn.module")
local check = require("lockstep.check")
local layer = require("lockstep.nn.function_layer")
local ops = require("lockstep.ops")
local sizes_kind = require("lockstep.nn.sizes_kind")

local ceil_mode = { "ceil_mode", check.boolean, default = false }
local return_indices = { "return_indices", check.boolean, default = false }

--- In adaptive pooling, a size that is nil stays as the input has it.
---@param dims integer
---@return lk.Kind
local function output_kind(dims)
  local place = check.range("", 1, dims, true)
  return check.kind(("a size, or a list of %d in which any may be nil"):format(dims), function(value)
    for key, entry in next, type(value) == "table" and value or { value } do
      if not place.accepts(key) or not check.count.accepts(entry) then
        return false
      end
    end
    return value ~= nil
  end)
end

--- Makes a pool's class. Its settings are PyTorch's, and those that are given as names are sizes.
---@param name string
---@param fn function
---@param ... string|lk.Setting
---@return lk.Module
local function pool(name, fn, ...)
  local dims = tonumber(name:match("%d")) --[[@as integer]]
  local positive, count = sizes_kind(dims, check.positive_integer), sizes_kind(dims, check.count)
  local known = {
    kernel_size = { "kernel_size", positive, required = true },
    stride = { "stride", positive },
    padding = { "padding", count, default = 0 },
    dilation = { "dilation", positive, default = 1 },
    output_size = { "output_size", output_kind(dims), required = true },
  }
  local settings = { ... }
  for i, setting in ipairs(settings) do
    settings[i] = known[setting] or setting
  end
  return layer(name, fn, settings --[=[@as lk.Setting[]]=])
end

---@param name string
---@param fn function
---@return lk.Module
local function max_pool(name, fn)
  return pool(name, fn, "kernel_size", "stride", "padding", "dilation", return_indices, ceil_mode)
end

---@param name string
---@param fn function
---@param ... lk.Setting
---@return lk.Module
local function average_pool(name, fn, ...)
  return pool(name, fn, "kernel_size", "stride", "padding", ceil_mode,
    { "count_include_pad", check.boolean, default = true }, ...)
end

---@param name string
---@param fn function
---@return lk.Module
local function power_pool(name, fn)
  local norm_type = { "norm_type", check.range("a number", -math.huge, math.huge), required = true }
  return pool(name, fn, norm_type, "kernel_size", "stride", ceil_mode)
end

---@param name string
---@param fn function
---@return lk.Module
local function unpool(name, fn)
  local Layer = Module.extend(pool(name, fn, "kernel_size", "stride", "padding"), name)

  function Layer:forward(x, indices, output_size)
    return fn(x, indices, self.kernel_size, self.stride, self.padding, output_size)
  end

  return Layer
end

---@class lk.Layers
local layers = {}

--- MaxPool2d for [batch, channels, length].
---@usage nn.MaxPool1d(kernel_size, { stride, padding = 0, dilation = 1, return_indices, ceil_mode })
layers.MaxPool1d = max_pool("MaxPool1d", ops.max_pool1d)
--- MaxPool2d for [batch, channels, depth, height, width].
---@usage nn.MaxPool3d(kernel_size, { stride, padding = 0, dilation = 1, return_indices, ceil_mode })
layers.MaxPool3d = max_pool("MaxPool3d", ops.max_pool3d)
--- AvgPool2d for [batch, channels, length].
---@usage nn.AvgPool1d(kernel_size, { stride, padding = 0, ceil_mode, count_include_pad = true })
layers.AvgPool1d = average_pool("AvgPool1d", ops.avg_pool1d)
--- AvgPool2d for [batch, channels, depth, height, width].
---@usage nn.AvgPool3d(kernel_size, { stride, padding = 0, ceil_mode, count_include_pad = true, divisor_override })
layers.AvgPool3d = average_pool("AvgPool3d", ops.avg_pool3d, { "divisor_override", check.integer })
--- Calls F.adaptive_max_pool1d.
---@usage nn.AdaptiveMaxPool1d(output_size, { return_indices })
layers.AdaptiveMaxPool1d = pool("AdaptiveMaxPool1d", ops.adaptive_max_pool1d, "output_size", return_indices)
--- Calls F.adaptive_max_pool3d.
---@usage nn.AdaptiveMaxPool3d(output_size, { return_indices })
layers.AdaptiveMaxPool3d = pool("AdaptiveMaxPool3d", ops.adaptive_max_pool3d, "output_size", return_indices)
--- Calls F.adaptive_avg_pool1d.
---@usage nn.AdaptiveAvgPool1d(output_size)
layers.AdaptiveAvgPool1d = pool("AdaptiveAvgPool1d", ops.adaptive_avg_pool1d, "output_size")
--- Calls F.adaptive_avg_pool3d.
---@usage nn.AdaptiveAvgPool3d(output_size)
layers.AdaptiveAvgPool3d = pool("AdaptiveAvgPool3d", ops.adaptive_avg_pool3d, "output_size")
--- Calls F.lp_pool1d.
---@usage nn.LPPool1d(norm_type, kernel_size, { stride, ceil_mode })
layers.LPPool1d = power_pool("LPPool1d", ops.lp_pool1d)
--- Calls F.lp_pool2d.
---@usage nn.LPPool2d(norm_type, kernel_size, { stride, ceil_mode })
layers.LPPool2d = power_pool("LPPool2d", ops.lp_pool2d)
--- Calls F.lp_pool3d.
---@usage nn.LPPool3d(norm_type, kernel_size, { stride, ceil_mode })
layers.LPPool3d = power_pool("LPPool3d", ops.lp_pool3d)
--- unpool(x, indices, output_size) calls F.max_unpool1d.
---@usage nn.MaxUnpool1d(kernel_size, { stride, padding = 0 })
layers.MaxUnpool1d = unpool("MaxUnpool1d", ops.max_unpool1d)
--- unpool(x, indices, output_size) calls F.max_unpool2d.
---@usage nn.MaxUnpool2d(kernel_size, { stride, padding = 0 })
layers.MaxUnpool2d = unpool("MaxUnpool2d", ops.max_unpool2d)
--- unpool(x, indices, output_size) calls F.max_unpool3d.
---@usage nn.MaxUnpool3d(kernel_size, { stride, padding = 0 })
layers.MaxUnpool3d = unpool("MaxUnpool3d", ops.max_unpool3d)

return layers
