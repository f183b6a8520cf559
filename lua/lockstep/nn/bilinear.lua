local Module = require("lockstep.nn.module")
local check = require("lockstep.check")
local ops = require("lockstep.ops")
local read_settings = require("lockstep.settings")
local uniform_parameter = require("lockstep.nn.uniform_parameter")

--- layer(x1, x2) calls F.bilinear.
---@usage nn.Bilinear(in1_features, in2_features, out_features, { bias = true, device, dtype })
---@class lk.Bilinear: lk.Module
---@overload fun(...: any): any
local Bilinear = Module:extend("Bilinear")

local SETTINGS = {
  { "in1_features", check.count, required = true },
  { "in2_features", check.count, required = true },
  { "out_features", check.count, required = true },
  { "bias", check.boolean, default = true },
  { "device", check.string },
  { "dtype", check.string },
}

function Bilinear:init(...)
  local given = read_settings("Bilinear", SETTINGS, ...)
  self.in1_features, self.in2_features = math.tointeger(given.in1_features), math.tointeger(given.in2_features)
  self.out_features = math.tointeger(given.out_features)
  self.weight = uniform_parameter({ self.out_features, self.in1_features, self.in2_features }, self.in1_features, given)
  self.bias = given.bias and uniform_parameter({ self.out_features }, self.in1_features, given) or nil
end

---@param x1 lk.Tensor
---@param x2 lk.Tensor
---@return lk.Tensor
function Bilinear:forward(x1, x2)
  return ops.bilinear(x1, x2, self.weight, self.bias)
end

---@return string
function Bilinear:extra_repr()
  return ("%d, %d, %d%s"):format(self.in1_features, self.in2_features, self.out_features,
    self.bias and "" or ", bias = false")
end

---@class lk.Layers
local layers = {}
layers.Bilinear = Bilinear

return layers
