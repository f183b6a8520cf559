--- The plain values that each module held when its constructor returned. A checkpoint compares them, since weights of
--- the right shapes may still have been trained for another model, such as one with other attention heads.
local constructed = {}

local MOST_ENTRIES, DEEPEST = 128, 3 -- a larger or deeper table is taken for data
local SCALARS = { boolean = true, number = true, string = true }

local records = setmetatable({}, { __mode = "k" })

---@param holder table
---@param depth integer
---@return table?
local function copy_scalars(holder, depth)
  local copy, count = {}, 0
  for key, value in next, holder do
    count = count + 1
    if count > MOST_ENTRIES and depth > 1 then
      return nil
    elseif SCALARS[type(value)] then
      copy[key] = value
    elseif type(value) == "table" and depth < DEEPEST and getmetatable(value) == nil then
      copy[key] = copy_scalars(value, depth + 1)
    end
  end
  return next(copy) ~= nil and copy or nil
end

---@param module lk.Module
function constructed.note(module)
  records[module] = copy_scalars(module, 1)
end

--- Numbers, strings and booleans, in tables as the module had them.
---@param module lk.Module
---@return table
function constructed.fields(module)
  return records[module] or {}
end

return constructed
