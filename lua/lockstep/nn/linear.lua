local Module = require("lockstep.nn.module")
local check = require("lockstep.check")
local ops = require("lockstep.ops")
local uniform_parameter = require("lockstep.nn.uniform_parameter")

--- x times the transpose of `weight`, which is [out_features, in_features], plus `bias`.
---@usage nn.Linear(in_features, out_features, { bias = true, device, dtype })
---@class lk.Linear: lk.Module
---@overload fun(...: any): any
local Linear = Module:extend("Linear")

local OPTIONS = { bias = check.boolean, dtype = check.string, device = check.string }

---@param in_features integer
---@param out_features integer
---@param options? { bias?: boolean, dtype?: string, device?: string }
function Linear:init(in_features, out_features, options)
  self.in_features = math.tointeger(check.argument("Linear", "in_features", in_features, check.count))
  self.out_features = math.tointeger(check.argument("Linear", "out_features", out_features, check.count))
  local given = check.options("Linear", options, OPTIONS)
  self.weight = uniform_parameter({ out_features, in_features }, in_features, given)
  self.bias = given.bias ~= false and uniform_parameter({ out_features }, in_features, given) or nil
end

---@param x lk.Tensor
---@return lk.Tensor
function Linear:forward(x)
  return ops.linear(x, self.weight, self.bias)
end

---@return string
function Linear:extra_repr()
  return ("%d, %d%s"):format(self.in_features, self.out_features, self.bias and "" or ", bias = false")
end

return Linear
