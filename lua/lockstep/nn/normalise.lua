--- Computes batch normalisation. Two fused ops pass over the input, and the steps between them work on one float64
--- number for each channel.
local check = require("lockstep.check")
local errors = require("lockstep.errors")
local ops = require("lockstep.ops")
local running_statistics = require("lockstep.nn.running_statistics")

---@class lk.Normalisation
---@field running_mean? lk.Tensor
---@field running_var? lk.Tensor
---@field weight? lk.Tensor
---@field bias? lk.Tensor
---@field training boolean uses the batch's statistics, and moves the running ones toward them
---@field momentum number|lk.Tensor
---@field eps number
---@field pool? fun(moments: lk.Tensor, count: integer): lk.Tensor, number|lk.Tensor adds the other ranks' batches

local VECTORS = { "running_mean", "running_var", "weight", "bias" }

---@param name string
---@param x lk.Tensor
---@param how lk.Normalisation
local function check_tensors(name, x, how)
  if check.argument(name, "the input", x, check.tensor):dim() < 2 or not x:is_floating_point() then
    errors.raise(name, "expected a floating-point input of shape [batch, channels, ...], got %s of shape [%s]",
      x.dtype, table.concat(x.shape, ", "))
  end
  for _, key in ipairs(VECTORS) do
    local vector = how[key]
    if vector and (vector:dim() ~= 1 or #vector ~= x:size(2)) then
      errors.raise(name, "an input of shape [%s] has %d channels, but %s has shape [%s]", table.concat(x.shape, ", "),
        x:size(2), key, table.concat(vector.shape, ", "))
    elseif vector and vector.device ~= x.device then
      errors.raise(name, "tensors are on different devices: the input on %s and %s on %s", x.device, key, vector.device)
    elseif vector and vector.dtype ~= x.dtype and not (vector.dtype == "float32" and x:element_size() == 2) then
      errors.raise(name, "the input is %s, but %s is %s; convert one with :to", x.dtype, key, vector.dtype)
    end
  end
  if (how.running_mean == nil) ~= (how.running_var == nil) then
    errors.raise(name, "give both running_mean and running_var, or neither")
  elseif not how.training and not how.running_mean then
    errors.raise(name, "running_mean and running_var are needed unless training = true")
  end
end

---@param running lk.Tensor
---@param current lk.Tensor
---@param momentum number|lk.Tensor
local function move_toward(running, current, momentum)
  running:copy_(running:to("float64") * (1 - momentum) + current:detach() * momentum)
end

---@param name string
---@param x lk.Tensor
---@param how lk.Normalisation
---@return lk.Tensor mean
---@return lk.Tensor variance
local function batch_statistics(name, x, how)
  local moments = ops.channel_moments(x, { dtype = "float64" })
  ---@type any
  local count = x:numel() // math.max(x:size(2), 1)
  if how.pool then
    moments, count = how.pool(moments, count)
  end
  if count == 1 then
    errors.raise(name, "expected more than 1 value per channel when training, got an input of shape [%s]%s",
      table.concat(x.shape, ", "), how.pool and ", and 1 value over all ranks" or "")
  end
  local mean, variance = moments[1], moments[2]
  if how.running_mean and count ~= 0 then
    running_statistics[how.running_mean], running_statistics[how.running_var] = true, true
    move_toward(how.running_mean, mean, how.momentum)
    move_toward(how.running_var, variance:detach() * (count / (count - 1)), how.momentum)
  end
  return mean, variance
end

---@param name string
---@param x lk.Tensor
---@param how lk.Normalisation
---@return lk.Tensor
return function(name, x, how)
  check_tensors(name, x, how)
  -- The gradient of x has two parts that nearly cancel, so they must be added before they are rounded to 16 bits.
  local wide = x:element_size() == 2 and x:to("float32") or x
  local mean, variance
  if how.training then
    mean, variance = batch_statistics(name, wide, how)
  else
    mean, variance = how.running_mean:detach(), how.running_var:detach():to("float64")
  end
  local scale = (variance + how.eps):rsqrt()
  return ops.channel_affine(wide, mean, how.weight and scale * how.weight or scale, how.bias):to(x.dtype)
end
