-- Optimizers as a script would write them.
local lk = require("lockstep")

local written = {}

written.Sign = lk.optim.Optimizer:extend("Sign", { lr = 1e-4, beta = 0.9 })
function written.Sign.update(_, parameter, gradient, state, group)
  state.mean = state.mean or lk.zeros_like(parameter)
  parameter:sub_(state.mean:lerp_(gradient, 1 - group.beta):sign(), { alpha = group.lr })
end

--- It counts in a Lua number, and replaces one of its tensors at each step.
written.AdamW = lk.optim.Optimizer:extend("MyAdamW",
  { lr = 1e-3, betas = { 0.9, 0.999 }, eps = 1e-8, weight_decay = 0.01 })
function written.AdamW.update(_, parameter, gradient, state, group)
  local first, second = group.betas[1], group.betas[2]
  state.step = (state.step or 0) + 1
  state.mean = (state.mean or lk.zeros_like(parameter)):lerp(gradient, 1 - first)
  state.square = state.square or lk.zeros_like(parameter)
  state.square:mul_(second):addcmul_(gradient, gradient, { value = 1 - second })
  local spread = (state.square / (1 - second ^ state.step)):sqrt() + group.eps
  parameter:mul_(1 - group.lr * group.weight_decay)
  parameter:addcdiv_(state.mean, spread, { value = -group.lr / (1 - first ^ state.step) })
end

return written
