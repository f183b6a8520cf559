--- A tensor's shape is a list of sizes, with a metatable that lets it be printed and compared as in PyTorch.
local core = require("lockstep.core")

local shape = {}

local Shape = core.shape_metatable

function Shape:__tostring()
  return "[" .. table.concat(self, ", ") .. "]"
end

function Shape.__concat(a, b)
  return tostring(a) .. tostring(b)
end

--- Lua calls this if either side is a shape, so the other may be any table.
function Shape.__eq(a, b)
  local first, second = getmetatable(a), getmetatable(b)
  if first and second and not rawequal(first, second) then
    return false
  end
  for _, pair in ipairs({ { a, b }, { b, a } }) do
    for key, size in next, pair[1] do
      if rawget(pair[2], key) ~= size then
        return false
      end
    end
  end
  return true
end

--- Whether the value is a table that is only data: one with no metatable, or a shape.
---@param value any
---@return boolean
function shape.is_plain_table(value)
  local metatable = debug.getmetatable(value)
  return type(value) == "table" and (metatable == nil or rawequal(metatable, Shape))
end

return shape
