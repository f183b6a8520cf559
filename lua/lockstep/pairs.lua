--- A `pairs` whose order is the same in every process, so that ranks that loop over a table stay in step.

local RANKS = { string = 2, number = 3, boolean = 4 }

--- Integers come first and strings next. Tables, functions and the like have no order that processes share.
---@param key any
---@return integer
local function rank_of(key)
  return math.type(key) == "integer" and 1 or RANKS[type(key)] or 5
end

---@param t table
---@return any[]
local function ranked_keys(t)
  local ranked = { {}, {}, {}, {}, {} }
  for key in next, t do
    local keys = ranked[rank_of(key)]
    keys[#keys + 1] = key
  end
  for rank = 1, 3 do
    table.sort(ranked[rank])
  end
  if #ranked[4] == 2 then
    ranked[4] = { false, true }
  end
  local keys = ranked[1]
  for rank = 2, 5 do
    table.move(ranked[rank], 1, #ranked[rank], #keys + 1, keys)
  end
  return keys
end

--- Most tables are lists, or have only names as keys, and need no ranking.
---@param t table
---@return any[]
local function ordered_keys(t)
  local keys, count, is_list, has_only_names = {}, 0, true, true
  for key in next, t do
    count = count + 1
    keys[count], is_list, has_only_names = key, is_list and key == count, has_only_names and type(key) == "string"
  end
  if is_list then
    return keys
  elseif not has_only_names then
    return ranked_keys(t)
  end
  table.sort(keys)
  return keys
end

local stock_pairs = pairs

--- Integer keys in order, then string keys sorted, then the rest. Entries may be changed or removed meanwhile.
---@generic K, V
---@param t table<K, V>
---@return fun(t: table<K, V>, key?: K): K, V
---@return table<K, V>
---@return nil
return function(t)
  local metatable = debug.getmetatable(t)
  if metatable and rawget(metatable, "__pairs") then
    return stock_pairs(t)
  elseif type(t) ~= "table" then
    error(("bad argument #1 to 'pairs' (table expected, got %s)"):format(type(t)), 2)
  end
  local keys, position = ordered_keys(t), 0
  return function()
    while position < #keys do
      position = position + 1
      local value = rawget(t, keys[position])
      if value ~= nil then
        return keys[position], value
      end
    end
  end, t, nil
end
