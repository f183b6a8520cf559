--- Formats and parses sets of ranks, such as "0-2,5". The client and the agent both use it.
local ranges = {}

---@param ranks integer[] ascending
---@return string
function ranges.format(ranks)
  local parts, first = {}, nil
  for i, rank in ipairs(ranks) do
    first = first or rank
    if ranks[i + 1] ~= rank + 1 then
      parts[#parts + 1], first = first == rank and tostring(rank) or first .. "-" .. rank, nil
    end
  end
  return table.concat(parts, ",")
end

--- Returns text such as "rank 2" or "ranks 0-1".
---@param ranks integer[]
---@return string
function ranges.name(ranks)
  return (#ranks == 1 and "rank " or "ranks ") .. ranges.format(ranks)
end

---@param set table<integer, any>
---@return integer[] keys ascending
function ranges.sorted(set)
  local ranks = {}
  for rank in next, set do
    ranks[#ranks + 1] = rank
  end
  table.sort(ranks)
  return ranks
end

--- Parses a set of ranks. It raises unless the text names ranks of a world of that size.
---@param text string
---@param size integer
---@return integer[]
function ranges.parse(text, size)
  local set = {}
  for part in (text == "all" and "0-" .. size - 1 or text):gmatch("[^,]*") do
    local first, last = part:match("^%s*(%d+)%-(%d+)%s*$")
    first = tonumber(first or part:match("^%s*(%d+)%s*$"))
    last = tonumber(last) or first
    if not first or last < first then
      error(("'%s' is not a list of ranks, such as 1, 0-2,5 or all"):format(text), 0)
    elseif last >= size then
      error(("there is no rank %.0f: the ranks are %s"):format(last, size > 1 and "0 to " .. size - 1 or "just 0"), 0)
    end
    for rank = first, last do
      set[rank] = true
    end
  end
  return ranges.sorted(set)
end

--- Splits "@1,3 x = 5" into its ranks, if it has any, and the rest.
---@param entry string
---@param size integer
---@return integer[]? ranks
---@return string rest
function ranges.split_target(entry, size)
  local target, rest = entry:match("^%s*@(%S*)%s*(.*)$")
  return target and ranges.parse(target, size), rest or entry
end

return ranges
