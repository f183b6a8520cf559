--- Implements :diff. The ranks send a fingerprint of each part of a value, and then the elements of only the first
--- tensor that differs.
local ops = require("lockstep.ops")
local ranges = require("lockstep.shell.ranges")
local screen = require("lockstep.shell.client.screen")

local CHUNK, MOST_MEASURED, MOST_NAMED = 1 << 19, 8, 5

---@param position integer from 0, in row-major order
---@param shape integer[]
---@return string
local function index_text(position, shape)
  local index = {}
  for dim = #shape, 1, -1 do
    index[dim], position = position % shape[dim] + 1, position // shape[dim]
  end
  return #shape > 0 and (" at { %s }"):format(table.concat(index, ", ")) or ""
end

--- Describes how a tensor on the rank `other` differs from the one of the same dtype and shape on the rank `usual`.
---@param connection lk.Connection
---@param leaf lk.Leaf
---@param usual integer
---@param other integer
---@return string
local function measure(connection, leaf, usual, other)
  local count, largest, where = 0, 0, nil
  for first = 1, leaf.numel, CHUNK do
    local length = math.min(CHUNK, leaf.numel - first + 1)
    local request = { verb = "elements", name = leaf.name, first = first, count = length }
    local answers = connection:ask_all({ usual, other }, request)
    local a, b = (answers[usual] or {}).values, (answers[other] or {}).values
    if not (a and b) then
      return "differs"
    end
    local both_nan = a:ne(a):to("int64") * b:ne(b):to("int64")
    count = count + (a:ne(b):to("int64") - both_nan):sum():item()
    local gaps = (a - b):abs()
    gaps = ops.where(gaps:eq(gaps), gaps, 0)
    local place = gaps:argmax():item()
    if gaps[place + 1]:item() > largest then
      largest = gaps[place + 1]:item()
      where = ("%s: %.9g, not %.9g"):format(index_text(first - 1 + place, leaf.shape), b[place + 1]:item(),
        a[place + 1]:item())
    end
  end
  if count == 0 then
    return "differs only in bits that do not change its value as a float"
  end
  return ("differs in %d of %d element%s"):format(count, leaf.numel, leaf.numel == 1 and "" or "s")
    .. (where and (", by at most %.3g%s"):format(largest, where) or "")
end

---@param leaf lk.Leaf?
---@return string
local function nan_text(leaf)
  return leaf and leaf.numel and leaf.nans > 0 and ("; %d NaN"):format(leaf.nans) or ""
end

---@param connection lk.Connection
---@param name string
---@param groups lk.AnswerGroup[]
local function show_first(connection, name, groups)
  local usual = groups[1].answer.leaf
  screen.write(("%s differs between ranks"):format(name), "failure")
  for index, group in ipairs(groups) do
    local leaf, text = group.answer.leaf, group.answer.text
    if index > 1 and leaf and usual and leaf.numel and leaf.text == usual.text then
      text = index <= MOST_MEASURED and measure(connection, leaf, groups[1].ranks[1], group.ranks[1]) or "differs"
    end
    if index > MOST_MEASURED then
      screen.note("and %d more versions", #groups - MOST_MEASURED)
      break
    end
    screen.labelled(group.ranks, text .. nan_text(leaf))
  end
end

---@param names string[]
---@return string
local function first_few(names)
  return table.concat(names, ", ", 1, math.min(#names, MOST_NAMED)) .. (#names > MOST_NAMED and ", ..." or "")
end

---@param session lk.Session
---@param ranks integer[]
---@param source string
return function(session, ranks, source)
  local names, by_name, answered = {}, {}, {}
  for _, task in ipairs(session:run(ranks, "leaves", source, true)) do
    local leaves = task.answer and task.answer.leaves
    answered[#answered + 1] = leaves and task.rank or nil
    for _, leaf in ipairs(leaves or {}) do
      names[#names + 1] = not by_name[leaf.name] and leaf.name or nil
      by_name[leaf.name] = by_name[leaf.name] or {}
      by_name[leaf.name][task.rank] = leaf
    end
  end
  local differing, with_nan = {}, {}
  for _, name in ipairs(names) do
    local versions, has_nan = {}, false
    for _, rank in ipairs(answered) do
      local leaf = by_name[name][rank]
      versions[rank] = { text = leaf and leaf.text or "nil", fingerprint = leaf and leaf.fingerprint, leaf = leaf }
      has_nan = has_nan or leaf and (leaf.nans or 0) > 0
    end
    local groups = screen.group(versions)
    if #groups > 1 and #differing == 0 then
      show_first(session.connection, name, groups)
    end
    differing[#differing + 1], with_nan[#with_nan + 1] = #groups > 1 and name or nil, has_nan and name or nil
  end
  session.connection:ask_all(answered, { verb = "elements" })

  if #differing > 1 then
    screen.write(("%d more of %d differ%s: %s"):format(#differing - 1, #names, #differing == 2 and "s" or "",
      first_few(table.move(differing, 2, #differing, 1, {}))))
  elseif #differing == 0 and #answered > 0 then
    screen.write(("%s is the same on %s (%d value%s compared)"):format(source, ranges.name(answered), #names,
      #names == 1 and "" or "s"))
  end
  if #with_nan > 0 then
    screen.write("NaN in " .. first_few(with_nan), "failure")
  end
end
