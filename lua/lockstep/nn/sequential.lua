local Module = require("lockstep.nn.module")
local chain = require("lockstep.nn.chain")
local check = require("lockstep.check")

--- Layers applied in turn. `seq[1]` is the first, `seq[-1]` the last, and `#seq` their number.
---@usage nn.Sequential(layer, ...)
---@class lk.Sequential: lk.Module
---@overload fun(...: any): any
local Sequential = Module:extend("Sequential")
Sequential.__index = require("lockstep.nn.index_array")

---@param ... lk.Module|function|table the layers, or one list of them
function Sequential:init(...)
  local layers = table.pack(...)
  if layers.n == 1 and type(layers[1]) == "table" and getmetatable(layers[1]) == nil then
    layers = table.pack(table.unpack(check.argument("Sequential", "the layers", layers[1], check.list)))
  end
  for i = 1, layers.n do
    self:append(layers[i])
  end
end

--- Adds a layer or a function at the end. Returns the Sequential.
---@param layer lk.Module|function
---@return lk.Sequential
function Sequential:append(layer)
  self[#self + 1] = check.argument("Sequential", ("layer %d"):format(#self + 1), layer, chain.layer_kind)
  return self
end

function Sequential:forward(x)
  return chain.apply(self, x)
end

return Sequential
