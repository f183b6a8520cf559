--- Optimizers, with PyTorch's defaults and arithmetic.
local check = require("lockstep.check")
local errors = require("lockstep.errors")
local fused = require("lockstep.optim.fused")
local lazy = require("lockstep.lazy")
local optimizer = require("lockstep.optim.optimizer")

---@class lk.optim
local optim = { Optimizer = optimizer.class, lr_scheduler = require("lockstep.optim.lr_scheduler") }

local rate = check.non_negative

--- Makes the constructor of a built-in optimizer, which takes a list of parameters or of groups.
---@param rule lk.FusedRule
---@return fun(parameters: table, options?: table): lk.Optimizer
local function built_in(rule)
  local algorithm = fused(rule)
  return function(parameters, options)
    return optimizer.new(optimizer.class, algorithm, parameters, options)
  end
end

--- Gradient descent. parameters is an array of tensors, or of groups { params, lr, ... }.
---@usage optim.SGD(parameters, { lr = 1e-3, momentum = 0, dampening = 0, weight_decay = 0, nesterov = false,
---  per_rank = false })
optim.SGD = built_in({
  name = "SGD",
  kinds = { lr = rate, momentum = rate, dampening = rate, weight_decay = rate, nesterov = check.boolean },
  defaults = { lr = 1e-3, momentum = 0, dampening = 0, weight_decay = 0, nesterov = false },
  moments = { "momentum_buffer" },
  validate = function(group)
    if group.nesterov and (group.momentum == 0 or group.dampening ~= 0) then
      return "nesterov needs a momentum above 0, and no dampening"
    end
  end,
  has_moments = function(group)
    return group.momentum ~= 0
  end,
  launch = function(native, group)
    native:sgd(group.lr, group.momentum, group.dampening, group.weight_decay, group.nesterov)
  end,
})

local betas = check.kind("two numbers from 0 up to 1, such as { 0.9, 0.999 }", function(value)
  return type(value) == "table" and #value == 2
    and rate.accepts(value[1]) and value[1] < 1
    and rate.accepts(value[2]) and value[2] < 1
end)

---@param name string
---@param weight_decay number
---@param decoupled boolean
local function adam(name, weight_decay, decoupled)
  return built_in({
    name = name,
    kinds = { lr = rate, betas = betas, eps = rate, weight_decay = rate },
    defaults = { lr = 1e-3, betas = { 0.9, 0.999 }, eps = 1e-8, weight_decay = weight_decay },
    moments = { "exp_avg", "exp_avg_sq" },
    has_moments = function()
      return true
    end,
    launch = function(native, group)
      native:adam(group.lr, group.betas[1], group.betas[2], group.eps, group.weight_decay, decoupled)
    end,
  })
end

--- Adam, with weight decay added to the gradient.
---@usage optim.Adam(parameters, { lr = 1e-3, betas = { 0.9, 0.999 }, eps = 1e-8, weight_decay = 0, per_rank = false })
optim.Adam = adam("Adam", 0, false)
--- Adam, with weight decay applied to the weights.
---@usage optim.AdamW(parameters, { lr = 1e-3, betas = { 0.9, 0.999 }, eps = 1e-8, weight_decay = 0.01,
---  per_rank = false })
optim.AdamW = adam("AdamW", 1e-2, true)

return lazy.extend(errors.export(optim), {
  ["lockstep.optim.swa_utils"] = "swa_utils",
  ["lockstep.optim.written"] = "Adafactor Lion Muon RMSprop",
})
