--- The functions of torch.special that models use. Most are other names for ops.
local check = require("lockstep.check")
local errors = require("lockstep.errors")
local ops = require("lockstep.ops")

---@class lk.special
---@field [string] function
local special = { expit = ops.sigmoid, gammaln = ops.lgamma, psi = ops.digamma }

for name in ("digamma erf erfc erfinv exp2 expm1 log1p log_softmax logit logsumexp polygamma sinc softmax xlogy")
:gmatch("%S+") do
  special[name] = ops[name]
end

--- Computes a function of 16-bit floats in float32, and rounds it once.
---@param name string
---@param x any
---@param compute fun(wide: lk.Tensor): lk.Tensor
---@return lk.Tensor
local function widely(name, x, compute)
  check.argument(name, "x", x, check.tensor)
  return compute(x.dtype == "float64" and x or x:to("float32")):to(x:is_floating_point() and x.dtype or "float32")
end

--- The standard normal distribution's probability of a value below x.
---@param x lk.Tensor
---@return lk.Tensor
function special.ndtr(x, ...)
  check.nothing("ndtr", ...)
  return widely("ndtr", x, function(wide)
    return ops.erfc(wide * -math.sqrt(0.5)) / 2
  end)
end

--- -x * log(x). It is 0 at 0, and -math.huge below that.
---@param x lk.Tensor
---@return lk.Tensor
function special.entr(x, ...)
  check.nothing("entr", ...)
  return widely("entr", x, function(wide)
    return ops.where(wide:lt(0), -math.huge, -ops.xlogy(wide, wide))
  end)
end

return errors.export(special)
