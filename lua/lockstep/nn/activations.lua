--- Defines the less common activations and dropouts. layers.lua has the rest.
local Module = require("lockstep.nn.module")
local check = require("lockstep.check")
local layer = require("lockstep.nn.function_layer")
local ops = require("lockstep.ops")
local read_settings = require("lockstep.settings")
local registry = require("lockstep.nn.registry")

local number = check.range("a number", -math.huge, math.huge)
local inplace, alpha = { "inplace", check.boolean }, { "alpha", number, default = 1 }
local lambd = { "lambd", check.non_negative, default = 0.5 }
local dropout, random = { { "p", check.probability, default = 0.5 }, inplace }, { heeds_training = true }

---@class lk.Layers
local layers = {}

--- Calls F.elu.
---@usage nn.ELU(alpha = 1, inplace)
layers.ELU = layer("ELU", ops.elu, { alpha, inplace })
--- Calls F.celu.
---@usage nn.CELU(alpha = 1, inplace)
layers.CELU = layer("CELU", ops.celu, { alpha, inplace })
--- Calls F.selu.
---@usage nn.SELU(inplace)
layers.SELU = layer("SELU", ops.selu, { inplace })
--- Calls F.mish.
---@usage nn.Mish(inplace)
layers.Mish = layer("Mish", ops.mish, { inplace })
--- Calls F.logsigmoid.
---@usage nn.LogSigmoid()
layers.LogSigmoid = layer("LogSigmoid", ops.logsigmoid, {})
--- Calls F.softsign.
---@usage nn.Softsign()
layers.Softsign = layer("Softsign", ops.softsign, {})
--- Calls F.hardtanh.
---@usage nn.Hardtanh(min_val = -1, max_val = 1, inplace)
layers.Hardtanh = layer("Hardtanh", ops.hardtanh,
  { { "min_val", number, default = -1 }, { "max_val", number, default = 1 }, inplace })
--- Calls F.relu6.
---@usage nn.ReLU6(inplace)
layers.ReLU6 = layer("ReLU6", ops.relu6, { inplace })
--- Calls F.hardsigmoid.
---@usage nn.Hardsigmoid(inplace)
layers.Hardsigmoid = layer("Hardsigmoid", ops.hardsigmoid, { inplace })
--- Calls F.hardswish.
---@usage nn.Hardswish(inplace)
layers.Hardswish = layer("Hardswish", ops.hardswish, { inplace })
--- Calls F.hardshrink.
---@usage nn.Hardshrink(lambd = 0.5)
layers.Hardshrink = layer("Hardshrink", ops.hardshrink, { lambd })
--- Calls F.softshrink.
---@usage nn.Softshrink(lambd = 0.5)
layers.Softshrink = layer("Softshrink", ops.softshrink, { lambd })
--- Calls F.tanhshrink.
---@usage nn.Tanhshrink()
layers.Tanhshrink = layer("Tanhshrink", ops.tanhshrink, {})
--- Calls F.threshold.
---@usage nn.Threshold(threshold, value, inplace)
layers.Threshold = layer("Threshold", ops.threshold,
  { { "threshold", number, required = true }, { "value", number, required = true }, inplace })
--- Calls F.rrelu.
---@usage nn.RReLU(lower = 1 / 8, upper = 1 / 3, inplace)
layers.RReLU = layer("RReLU", ops.rrelu,
  { { "lower", number, default = 1 / 8 }, { "upper", number, default = 1 / 3 }, inplace }, random)
--- Calls F.glu.
---@usage nn.GLU(dim = -1)
layers.GLU = layer("GLU", ops.glu, { { "dim", check.integer, default = -1 } })
--- Calls F.softmin.
---@usage nn.Softmin(dim)
layers.Softmin = layer("Softmin", ops.softmin, { { "dim", check.integer, required = true } })
--- The softmax over the channels of images.
---@usage nn.Softmax2d()
layers.Softmax2d = layer("Softmax2d", function(x)
  return ops.softmax(x, -3)
end, {})

--- Calls F.dropout1d.
---@usage nn.Dropout1d(p = 0.5, inplace)
layers.Dropout1d = layer("Dropout1d", ops.dropout1d, dropout, random)
--- Calls F.dropout3d.
---@usage nn.Dropout3d(p = 0.5, inplace)
layers.Dropout3d = layer("Dropout3d", ops.dropout3d, dropout, random)
--- Calls F.alpha_dropout.
---@usage nn.AlphaDropout(p = 0.5, inplace)
layers.AlphaDropout = layer("AlphaDropout", ops.alpha_dropout, dropout, random)
--- Calls F.feature_alpha_dropout.
---@usage nn.FeatureAlphaDropout(p = 0.5, inplace)
layers.FeatureAlphaDropout = layer("FeatureAlphaDropout", ops.feature_alpha_dropout, dropout, random)

--- A leaky ReLU that learns its slope, or one for each channel.
---@usage nn.PReLU(num_parameters = 1, init = 0.25, { device, dtype })
---@class lk.PReLU: lk.Module
---@overload fun(...: any): any
local PReLU = Module:extend("PReLU")
layers.PReLU = PReLU

local PRELU = {
  { "num_parameters", check.positive_integer, default = 1 },
  { "init", number, default = 0.25 },
  { "device", check.string },
  { "dtype", check.string },
}

function PReLU:init(...)
  local given = read_settings("PReLU", PRELU, ...)
  self.num_parameters = math.tointeger(given.num_parameters)
  self.weight = registry.parameter(
    ops.full({ self.num_parameters }, given.init, { dtype = given.dtype, device = given.device }))
end

---@param x lk.Tensor
---@return lk.Tensor
function PReLU:forward(x)
  return ops.prelu(x, self.weight)
end

---@return string
function PReLU:extra_repr()
  return tostring(self.num_parameters)
end

return layers
