--- Defines the layers that normalise each item of a batch by itself, so that the ranks need not pool their statistics.
local F = require("lockstep.nn.functional")
local Module = require("lockstep.nn.module")
local check = require("lockstep.check")
local errors = require("lockstep.errors")
local function_layer = require("lockstep.nn.function_layer")
local ops = require("lockstep.ops")
local read_settings = require("lockstep.settings")
local registry = require("lockstep.nn.registry")

local eps, bias = { "eps", check.non_negative, default = 1e-5 }, { "bias", check.boolean, default = true }
local device, dtype = { "device", check.string }, { "dtype", check.string }

---@param channels integer
---@param value number
---@param given table<string, any>
---@return lk.Tensor
local function vector(channels, value, given)
  return ops.full({ channels }, value, { dtype = given.dtype, device = given.device })
end

---@param norm lk.Module
---@param channels integer
---@param given table<string, any>
local function init_affine(norm, channels, given)
  norm.eps, norm.affine = given.eps, given.affine
  if given.affine then
    norm.weight = registry.parameter(vector(channels, 1, given))
    norm.bias = given.bias and registry.parameter(vector(channels, 0, given)) or nil
  end
end

--- Calls F.group_norm, with a weight and a bias for each channel.
---@usage nn.GroupNorm(num_groups, num_channels, { eps = 1e-5, affine = true, bias = true, device, dtype })
---@class lk.GroupNorm: lk.Module
---@overload fun(...: any): any
local GroupNorm = Module:extend("GroupNorm")

local GROUP_NORM = {
  { "num_groups", check.positive_integer, required = true },
  { "num_channels", check.count, required = true },
  eps,
  { "affine", check.boolean, default = true },
  device,
  dtype,
  bias,
}

function GroupNorm:init(...)
  local given = read_settings("GroupNorm", GROUP_NORM, ...)
  self.num_groups, self.num_channels = math.tointeger(given.num_groups), math.tointeger(given.num_channels)
  if self.num_channels % self.num_groups ~= 0 then
    errors.raise("GroupNorm", "%d channels do not divide into %d groups; the groups come first", self.num_channels,
      self.num_groups)
  end
  init_affine(self, self.num_channels, given)
end

---@param x lk.Tensor
---@return lk.Tensor
function GroupNorm:forward(x)
  return ops.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
end

---@return string
function GroupNorm:extra_repr()
  return ("%d, %d, eps = %s%s"):format(self.num_groups, self.num_channels, self.eps,
    self.affine and "" or ", affine = false")
end

---@class lk.InstanceNorm: lk.Module
---@overload fun(...: any): any
local InstanceNorm = Module:extend("InstanceNorm")

local INSTANCE_NORM = {
  { "num_features", check.count, required = true },
  eps,
  { "momentum", check.probability, default = 0.1 },
  { "affine", check.boolean, default = false },
  { "track_running_stats", check.boolean, default = false },
  device,
  dtype,
  bias,
}

function InstanceNorm:init(...)
  local given = read_settings(self.class_name, INSTANCE_NORM, ...)
  self.num_features, self.momentum = math.tointeger(given.num_features), given.momentum
  self.track_running_stats = given.track_running_stats
  init_affine(self, self.num_features, given)
  if self.track_running_stats then
    self:register_buffer("running_mean", vector(self.num_features, 0, given))
    self:register_buffer("running_var", vector(self.num_features, 1, given))
    -- PyTorch's state has this, and never counts in it.
    self:register_buffer("num_batches_tracked", ops.zeros({}, { dtype = "int64", device = given.device }))
  end
end

---@param x lk.Tensor
---@return lk.Tensor
function InstanceNorm:forward(x)
  local leading = check.argument(self.class_name, "the input", x, check.tensor):dim() - self.dims
  if leading ~= 1 and leading ~= 2 then
    errors.raise(self.class_name, "expected shape [batch, channels, %s] or the same with no batch, got [%s]",
      ({ "length", "height, width", "depth, height, width" })[self.dims], table.concat(x.shape, ", "))
  end
  local y = F.instance_norm(leading == 1 and x:unsqueeze(1) or x, self.running_mean, self.running_var, self.weight,
    self.bias, self.training or not self.track_running_stats, self.momentum, self.eps)
  return leading == 1 and y:squeeze(1) or y
end

---@return string
function InstanceNorm:extra_repr()
  return ("%d, eps = %s%s%s"):format(self.num_features, self.eps, self.affine and ", affine = true" or "",
    self.track_running_stats and ", track_running_stats = true" or "")
end

---@param dims integer
---@return lk.InstanceNorm
local function instance_norm_for(dims)
  local Norm = InstanceNorm:extend(("InstanceNorm%dd"):format(dims))
  Norm.dims = dims
  return Norm
end

---@class lk.Layers
local layers = {}
layers.GroupNorm = GroupNorm

--- Calls F.instance_norm on [batch, channels, length].
---@usage nn.InstanceNorm1d(num_features, { eps = 1e-5, momentum = 0.1, affine, track_running_stats, bias = true,
---  device, dtype })
layers.InstanceNorm1d = instance_norm_for(1)
--- InstanceNorm1d for [batch, channels, height, width].
---@usage nn.InstanceNorm2d(num_features, { eps = 1e-5, momentum = 0.1, affine, track_running_stats, bias = true,
---  device, dtype })
layers.InstanceNorm2d = instance_norm_for(2)
--- InstanceNorm1d for [batch, channels, depth, height, width].
---@usage nn.InstanceNorm3d(num_features, { eps = 1e-5, momentum = 0.1, affine, track_running_stats, bias = true,
---  device, dtype })
layers.InstanceNorm3d = instance_norm_for(3)

--- Calls F.local_response_norm.
---@usage nn.LocalResponseNorm(size, { alpha = 1e-4, beta = 0.75, k = 1 })
layers.LocalResponseNorm = function_layer("LocalResponseNorm", ops.local_response_norm, {
  { "size", check.positive_integer, required = true },
  { "alpha", check.non_negative, default = 1e-4 },
  { "beta", check.non_negative, default = 0.75 },
  { "k", check.non_negative, default = 1 },
})

return layers
