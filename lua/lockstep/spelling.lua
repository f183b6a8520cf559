--- Finds the name that a misspelt one was meant to be. Every "did you mean" comes from here.
local spelling = {}

local MOST_EDITS = 3

--- The insertions, deletions, substitutions and swaps of neighbours that turn one word into the other.
---@param a string
---@param b string
---@return integer
local function edit_distance(a, b)
  local earlier, above = {}, {}
  for j = 0, #b do
    above[j] = j
  end
  for i = 1, #a do
    local row = { [0] = i }
    for j = 1, #b do
      row[j] = math.min(above[j] + 1, row[j - 1] + 1, above[j - 1] + (a:byte(i) == b:byte(j) and 0 or 1))
      if i > 1 and j > 1 and a:byte(i) == b:byte(j - 1) and a:byte(i - 1) == b:byte(j) then
        row[j] = math.min(row[j], earlier[j - 2] + 1)
      end
    end
    earlier, above = above, row
  end
  return above[#b]
end

--- Two words are close if at most one letter in four is wrong, or one in a word of three. They are also close if one
--- is the other cut short at either end, and is at least half of it.
---@param a string
---@param b string
---@return integer? distance nil unless they are close
local function closeness(a, b)
  local short, long = a, b
  if #a > #b then
    short, long = b, a
  end
  local is_cut = long:sub(1, #short) == short or long:sub(#long - #short + 1) == short
  if a == b or is_cut and #short >= 3 and 2 * #short >= #long then
    return #long - #short
  end
  local allowed = #long == 3 and 1 or math.min(#long // 4, MOST_EDITS)
  local distance = #long - #short <= allowed and #long <= 256 and edit_distance(a, b)
  return distance and distance <= allowed and distance or nil
end

--- The closest candidate, whatever its case, or nil if none is close. Of several that are as close, the first.
---@param word string
---@param candidates string[]
---@return string?
function spelling.closest(word, candidates)
  local closest, least = nil, math.huge
  for _, candidate in ipairs(candidates) do
    local distance = closeness(word:lower(), candidate:lower())
    if distance and distance < least then
      closest, least = candidate, distance
    end
  end
  return closest
end

return spelling
