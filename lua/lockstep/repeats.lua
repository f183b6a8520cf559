--- Guards code that copies a table once for each place where it occurs. Forty tables, each holding the next twice,
--- would take it years.
local repeats = {}

local MOST = 1 << 27
local DEEPEST = 2000 -- every caller refuses less

--- Why the value is too large to copy so, if it is. A cycle is left for the caller to find.
---@param value any
---@param copied? table<table, any> its keys are the tables that count; by default, all do
---@return string?
function repeats.problem(value, copied)
  local sizes, distinct = {}, 0
  local function size_of(item, depth)
    if type(item) ~= "table" or copied and copied[item] == nil or depth > DEEPEST then
      return 0
    elseif not sizes[item] then
      local size = 0.0
      sizes[item] = size
      for key, entry in next, item do
        size = size + 1 + (type(key) == "table" and size_of(key, depth + 1) or 0)
          + (type(entry) == "table" and size_of(entry, depth + 1) or 0)
        distinct = distinct + 1
      end
      sizes[item] = size
    end
    return sizes[item]
  end
  local is_excessive = size_of(value, 1) - distinct > MOST
  return is_excessive and "tables that occur in several places would repeat more than 2^27 entries" or nil
end

return repeats
