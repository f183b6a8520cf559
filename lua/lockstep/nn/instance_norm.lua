--- Defines F.instance_norm, which is group_norm with a group for each channel, and may keep running statistics.
local check = require("lockstep.check")
local errors = require("lockstep.errors")
local normalise = require("lockstep.nn.normalise")
local ops = require("lockstep.ops")
local read_settings = require("lockstep.settings")
local running_statistics = require("lockstep.nn.running_statistics")

local NAME = "instance_norm"

local SETTINGS = {
  { "running_mean", check.tensor },
  { "running_var", check.tensor },
  { "weight", check.tensor },
  { "bias", check.tensor },
  { "use_input_stats", check.boolean, default = true },
  { "momentum", check.range("a finite number", -1e308, 1e308), default = 0.1 },
  { "eps", check.non_negative, default = 1e-5 },
}

---@param x lk.Tensor
---@param given table<string, any>
---@return integer length the number of values in each channel of an item
local function check_tensors(x, given)
  local length = 1
  for dim = 3, x:dim() do
    length = length * x:size(dim)
  end
  if length == 1 then
    errors.raise(NAME, "expected shape [batch, channels, ...] with more than 1 value in each channel, got [%s]",
      table.concat(x.shape, ", "))
  elseif (given.running_mean == nil) ~= (given.running_var == nil) then
    errors.raise(NAME, "give both running_mean and running_var, or neither")
  end
  for _, key in ipairs({ "running_mean", "running_var", "weight", "bias" }) do
    local vector = given[key]
    if vector and (vector:dim() ~= 1 or #vector ~= x:size(2)) then
      errors.raise(NAME, "an input of shape [%s] has %d channels, but %s has shape [%s]", table.concat(x.shape, ", "),
        x:size(2), key, table.concat(vector.shape, ", "))
    end
  end
  return length
end

--- Moves the running statistics toward the mean of the items' own.
---@param x lk.Tensor
---@param length integer
---@param given table<string, any>
local function track(x, length, given)
  local moments = ops.channel_moments(x:detach():reshape({ 1, -1, length }), { dtype = "float64" })
  moments = moments:view({ 2, #x, -1 }):mean(2)
  for i, running in ipairs({ given.running_mean, given.running_var }) do
    running_statistics[running] = true
    running:copy_(running:to("float64"):lerp(moments[i] * (i == 2 and length / (length - 1) or 1), given.momentum))
  end
end

---@class lk.functional
local F = {}

--- Brings each channel of each item to mean 0 and variance 1, and updates any running statistics in place. Without
--- use_input_stats, it normalises by those.
---@usage F.instance_norm(x, { running_mean, running_var, weight, bias, use_input_stats = true, momentum = 0.1,
---  eps = 1e-5 })
---@param x lk.Tensor
---@param ... any the settings, in order or in a last table
---@return lk.Tensor
function F.instance_norm(x, ...)
  local given = read_settings(NAME, SETTINGS, ...)
  check.argument(NAME, "the input", x, check.tensor)
  if not given.use_input_stats then
    if not given.running_mean then
      errors.raise(NAME, "running_mean and running_var are needed unless use_input_stats = true")
    end
    return normalise(NAME, x, given)
  end
  local length = check_tensors(x, given)
  local y = ops.group_norm(x, math.max(x:size(2), 1), given.weight, given.bias, given.eps):to(x.dtype)
  if given.running_mean and x:numel() > 0 then
    track(x, length, given)
  end
  return y
end

return errors.export(F)
