--- Applies layers in turn, and gives a GPU the runs of them that it has a fused op for.
local Linear = require("lockstep.nn.linear")
local check = require("lockstep.check")
local core = require("lockstep.core")
local hooks = require("lockstep.nn.hooks")
local layers = require("lockstep.nn.layers")
local ops = require("lockstep.ops")
local registry = require("lockstep.nn.registry")
local snapshot = require("lockstep.nn.snapshot")

local chain = {}

chain.layer_kind = check.kind("a module, such as nn.ReLU(), or a function", function(value)
  return registry.is_module(value) or type(value) == "function"
end)

local linear_forward, gelu_forward = Linear.forward, layers.GELU.forward

--- Whether calling the layer would run that forward, and nothing else.
---@param layer any
---@param forward function
---@return boolean
local function only_runs(layer, forward)
  return type(layer) == "table" and layer.forward == forward and getmetatable(layer).__call == Linear.__call
    and not hooks.attached[layer]
end

--- A computed weight, such as spectral_norm's, may change its module each time that it is read.
---@param layer lk.Module
---@param x lk.Tensor
---@return boolean
local function stores_weight_beside(layer, x)
  local weight = rawget(layer, "weight")
  return core.is_tensor(weight) and weight.device == x.device
end

--- Layers that do not fit are left to raise their own errors, which name them.
---@param x any
---@param first lk.Module
---@param second lk.Module
---@return boolean
local function fit_on_gpu(x, first, second)
  if not (core.is_tensor(x) and x.device ~= "cpu" and x:dim() > 0 and x:is_floating_point()) then
    return false
  end
  return x:size(-1) == first.in_features and first.out_features == second.in_features and x.dtype ~= "float64"
    and stores_weight_beside(first, x) and stores_weight_beside(second, x)
end

---@param list any the layers, as an array
---@param x any
---@return any
local function with_fusions(list, x)
  local i, count = 1, #list
  while i <= count do
    local first = list[i]
    ---@type any, any
    local gelu, second = i + 2 <= count and list[i + 1], i + 2 <= count and list[i + 2]
    if only_runs(gelu, gelu_forward) and gelu.approximate == "tanh" and only_runs(first, linear_forward)
      and only_runs(second, linear_forward) and fit_on_gpu(x, first, second) then
      for _, layer in ipairs(snapshot.on_call and { first, gelu, second } or {}) do
        snapshot.on_call(layer)
      end
      x, i = ops.gelu_mlp(x, first.weight, first.bias, second.weight, second.bias, { approximate = "tanh" }), i + 3
    else
      x, i = first(x), i + 1
    end
  end
  return x
end

local is_autocast_enabled = core.is_autocast_enabled

---@param list any the layers, as an array
---@param x any
---@return any
function chain.apply(list, x)
  if is_autocast_enabled() then
    return with_fusions(list, x)
  end
  for i = 1, #list do
    x = list[i](x)
  end
  return x
end

return chain
