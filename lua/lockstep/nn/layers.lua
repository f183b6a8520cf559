--- The layers without parameters. Each keeps its settings as fields and calls one op.
local check = require("lockstep.check")
local layer = require("lockstep.nn.plain_layer")
local ops = require("lockstep.ops")

local inplace = { "inplace", check.boolean }
local dim = { "dim", check.integer, required = true }
local reduction = { "reduction", check.one_of("mean", "sum", "none"), default = "mean" }

---@class lk.Layers
local layers = {}

--- Returns its input.
---@usage nn.Identity()
layers.Identity = layer("Identity", {}, function(_, x)
  return x
end)

--- max(x, 0). No layer works in place. With inplace, using its input in the graph afterwards is an error.
---@usage nn.ReLU(inplace)
layers.ReLU = layer("ReLU", { inplace }, function(_, x)
  return ops.relu(x)
end)

local leak = { "negative_slope", check.range("a number", -math.huge, math.huge), default = 0.01 }
--- x where it is positive, and negative_slope times x elsewhere.
---@usage nn.LeakyReLU(negative_slope = 0.01, inplace)
layers.LeakyReLU = layer("LeakyReLU", { leak, inplace }, function(self, x)
  return ops.leaky_relu(x, self.negative_slope)
end)

local ramp = { { "beta", check.positive, default = 1 }, { "threshold", check.non_negative, default = 20 } }
--- A smooth ReLU: log(1 + exp(beta x)) / beta.
---@usage nn.Softplus(beta = 1, threshold = 20)
layers.Softplus = layer("Softplus", ramp, function(self, x)
  return ops.softplus(x, self.beta, self.threshold)
end)

--- x times the normal distribution function of x, or with "tanh" an approximation.
---@usage nn.GELU(approximate = "none")
layers.GELU = layer("GELU", { { "approximate", check.one_of("none", "tanh") } }, function(self, x)
  return ops.gelu(x, { approximate = self.approximate })
end)

--- x times sigmoid(x).
---@usage nn.SiLU(inplace)
layers.SiLU = layer("SiLU", { inplace }, function(_, x)
  return ops.silu(x)
end)

--- 1 / (1 + exp(-x)).
---@usage nn.Sigmoid()
layers.Sigmoid = layer("Sigmoid", {}, function(_, x)
  return ops.sigmoid(x)
end)

--- The hyperbolic tangent.
---@usage nn.Tanh()
layers.Tanh = layer("Tanh", {}, function(_, x)
  return ops.tanh(x)
end)

--- Exponentials, scaled to sum to 1 along a dimension.
---@usage nn.Softmax(dim)
layers.Softmax = layer("Softmax", { dim }, function(self, x)
  return ops.softmax(x, self.dim)
end)

--- The logarithm of the softmax along a dimension.
---@usage nn.LogSoftmax(dim)
layers.LogSoftmax = layer("LogSoftmax", { dim }, function(self, x)
  return ops.log_softmax(x, self.dim)
end)

--- In training, zeroes each element with chance p, and scales the rest by 1 / (1 - p).
---@usage nn.Dropout(p = 0.5, inplace)
layers.Dropout = layer("Dropout", { { "p", check.probability, default = 0.5 }, inplace }, function(self, x)
  return ops.dropout(x, self.p, self.training)
end)

local flattened = { { "start_dim", check.integer, default = 2 }, { "end_dim", check.integer, default = -1 } }
--- Merges dimensions; by default, all but the batch.
---@usage nn.Flatten(start_dim = 2, end_dim = -1)
layers.Flatten = layer("Flatten", flattened, function(self, x)
  return ops.flatten(x, self.start_dim, self.end_dim)
end)

local weight = { "weight", check.tensor }
local ignore_index = { "ignore_index", check.integer }
local classification = { weight, ignore_index, reduction, { "label_smoothing", check.probability } }
--- loss(logits, target), where labels count from 0.
---@usage nn.CrossEntropyLoss({ weight, ignore_index, reduction = "mean", label_smoothing })
layers.CrossEntropyLoss = layer("CrossEntropyLoss", classification, function(self, logits, target)
  return ops.cross_entropy(logits, target, self.weight,
    { ignore_index = self.ignore_index, reduction = self.reduction, label_smoothing = self.label_smoothing })
end)

--- loss(log_probabilities, target), where labels count from 0.
---@usage nn.NLLLoss({ weight, ignore_index, reduction = "mean" })
layers.NLLLoss = layer("NLLLoss", { weight, ignore_index, reduction }, function(self, input, target)
  return ops.nll_loss(input, target, self.weight, { ignore_index = self.ignore_index, reduction = self.reduction })
end)

--- loss(probabilities, target): binary cross entropy.
---@usage nn.BCELoss({ weight, reduction = "mean" })
layers.BCELoss = layer("BCELoss", { weight, reduction }, function(self, input, target)
  return ops.binary_cross_entropy(input, target, self.weight, { reduction = self.reduction })
end)

local with_logits = { weight, reduction, { "pos_weight", check.tensor } }
--- loss(logits, target): binary cross entropy of the sigmoid, computed stably.
---@usage nn.BCEWithLogitsLoss({ weight, reduction = "mean", pos_weight })
layers.BCEWithLogitsLoss = layer("BCEWithLogitsLoss", with_logits, function(self, input, target)
  local options = { pos_weight = self.pos_weight, reduction = self.reduction }
  return ops.binary_cross_entropy_with_logits(input, target, self.weight, options)
end)

--- loss(input, target): the squared difference.
---@usage nn.MSELoss({ reduction = "mean" })
layers.MSELoss = layer("MSELoss", { reduction }, function(self, input, target)
  return ops.mse_loss(input, target, { reduction = self.reduction })
end)

--- loss(input, target): the absolute difference.
---@usage nn.L1Loss({ reduction = "mean" })
layers.L1Loss = layer("L1Loss", { reduction }, function(self, input, target)
  return ops.l1_loss(input, target, { reduction = self.reduction })
end)

local smoothed = { reduction, { "beta", check.non_negative, default = 1 } }
--- loss(input, target): the absolute difference, but a parabola within beta of the target.
---@usage nn.SmoothL1Loss({ reduction = "mean", beta = 1 })
layers.SmoothL1Loss = layer("SmoothL1Loss", smoothed, function(self, input, target)
  return ops.smooth_l1_loss(input, target, { reduction = self.reduction, beta = self.beta })
end)

return layers
