local check = require("lockstep.check")
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local lazy = require("lockstep.lazy")
local normalise = require("lockstep.nn.normalise")
local ops = require("lockstep.ops")
local read_settings = require("lockstep.settings")

---@class lk.functional: lk.FunctionalOps
---@field ctc_loss function These four are loaded on first use, and the type checker may meet their layers first.
---@field instance_norm function
---@field interpolate function
---@field triplet_margin_with_distance_loss function
local F = {
  relu = ops.relu,
  sigmoid = ops.sigmoid,
  tanh = ops.tanh,
  softmax = ops.softmax,
  log_softmax = ops.log_softmax,
  unfold = ops.im2col,
}

for _, op in ipairs(core.ops) do
  if op.functional then
    F[op.name] = op.call
  end
end

local BATCH_NORM = {
  { "running_mean", check.tensor },
  { "running_var", check.tensor },
  { "weight", check.tensor },
  { "bias", check.tensor },
  { "training", check.boolean, default = false },
  { "momentum", check.probability, default = 0.1 },
  { "eps", check.non_negative, default = 1e-5 },
}

--- Normalises each position of dimension 2. In training, it updates the running statistics in place.
---@usage F.batch_norm(x, running_mean, running_var, { weight, bias, training = false, momentum = 0.1, eps = 1e-5 })
---@param x lk.Tensor
---@param ... any running_mean, running_var, weight, bias, training, momentum and eps, in order or in a last table
---@return lk.Tensor
function F.batch_norm(x, ...)
  return normalise("batch_norm", x, read_settings("batch_norm", BATCH_NORM, ...))
end

return lazy.extend(errors.export(F), {
  ["lockstep.nn.ctc"] = "ctc_loss",
  ["lockstep.nn.instance_norm"] = "instance_norm",
  ["lockstep.nn.interpolate"] = "interpolate upsample upsample_bilinear upsample_nearest",
  ["lockstep.nn.multi_head_function"] = "multi_head_attention_forward",
  ["lockstep.nn.triplet"] = "triplet_margin_with_distance_loss",
})
