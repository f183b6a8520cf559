local Module = require("lockstep.nn.module")
local check = require("lockstep.check")
local errors = require("lockstep.errors")
local ops = require("lockstep.ops")
local read_settings = require("lockstep.settings")
local sizes = require("lockstep.nn.sizes")
local uniform_parameter = require("lockstep.nn.uniform_parameter")

--- Slides filters over images. Each size is a number or a pair, and padding may also be "same" or "valid".
--- padding_mode may also be "reflect", "replicate" or "circular".
---@usage nn.Conv2d(in_channels, out_channels, kernel_size, { stride = 1, padding = 0, dilation = 1, groups = 1,
---  bias = true, padding_mode = "zeros", device, dtype })
---@class lk.Conv2d: lk.Module
---@overload fun(...: any): any
local Conv2d = Module:extend("Conv2d")

local RULE = check.one_of("same", "valid")
local PADDING = check.kind(sizes.count.description .. ', or "same" or "valid"', function(value)
  return RULE.accepts(value) or sizes.count.accepts(value)
end)

local SETTINGS = {
  { "in_channels", check.positive_integer, required = true },
  { "out_channels", check.positive_integer, required = true },
  { "kernel_size", sizes.positive, required = true },
  { "stride", sizes.positive, default = 1 },
  { "padding", PADDING, default = 0 },
  { "dilation", sizes.positive, default = 1 },
  { "groups", check.positive_integer, default = 1 },
  { "bias", check.boolean, default = true },
  { "padding_mode", check.one_of("zeros", "reflect", "replicate", "circular"), default = "zeros" },
  { "device", check.string },
  { "dtype", check.string },
}

---@param ... any PyTorch's arguments, in order or in a last table
function Conv2d:init(...)
  local given = read_settings("Conv2d", SETTINGS, ...)
  for _, name in ipairs({ "in_channels", "out_channels" }) do
    if given[name] % given.groups ~= 0 then
      errors.raise("Conv2d", "%s must be a multiple of groups, got %d and %d", name, given[name], given.groups)
    end
    self[name] = math.tointeger(given[name])
  end
  self.groups, self.padding_mode = math.tointeger(given.groups), given.padding_mode
  self.kernel_size, self.stride = sizes.pair(given.kernel_size), sizes.pair(given.stride)
  self.padding = RULE.accepts(given.padding) and given.padding or sizes.pair(given.padding)
  self.dilation = sizes.pair(given.dilation)
  if self.padding == "same" and math.max(table.unpack(self.stride)) > 1 then
    errors.raise("Conv2d", 'padding = "same" needs a stride of 1, got %s', sizes.show(given.stride))
  end

  local inputs, rows, columns = self.in_channels // self.groups, table.unpack(self.kernel_size)
  local fan = inputs * rows * columns
  self.weight = uniform_parameter({ self.out_channels, inputs, rows, columns }, fan, given)
  self.bias = given.bias and uniform_parameter({ self.out_channels }, fan, given) or nil
end

--- Returns the padding as F.pad takes it: left, right, top and bottom.
---@param layer lk.Conv2d
---@return integer[]
local function margins(layer)
  local function total(axis)
    if layer.padding == "same" then
      return (layer.kernel_size[axis] - 1) * layer.dilation[axis]
    end
    return layer.padding == "valid" and 0 or 2 * layer.padding[axis]
  end
  return { total(2) // 2, (total(2) + 1) // 2, total(1) // 2, (total(1) + 1) // 2 }
end

---@param x lk.Tensor
---@return lk.Tensor
function Conv2d:forward(x)
  local padding = self.padding
  if self.padding_mode ~= "zeros" then
    x, padding = ops.pad(x, margins(self), self.padding_mode), "valid"
  end
  return ops.conv2d(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)
end

---@return string
function Conv2d:extra_repr()
  local options = sizes.show_settings(self, { table.unpack(SETTINGS, 3, 7) })
  local bias = self.bias and "" or ", bias = false"
  local mode = self.padding_mode == "zeros" and "" or ", padding_mode = " .. self.padding_mode
  return ("%d, %d, %s%s"):format(self.in_channels, self.out_channels, options, mode) .. bias
end

return Conv2d
