--- Completes names from the live values of the first stopped rank that the line is for.
local ranges = require("lockstep.shell.ranges")

local WIDTH, MOST_LISTED = 100, 200

---@param names string[] sorted
---@return string
local function columns(names)
  local width, rows = 0, {}
  for _, name in ipairs(names) do
    width = math.max(width, #name + 2)
  end
  local height = math.ceil(math.min(#names, MOST_LISTED) / math.max(1, WIDTH // width))
  for i = 1, math.min(#names, MOST_LISTED) do
    local row = (i - 1) % height + 1
    rows[row] = (rows[row] or "") .. names[i] .. (" "):rep(width - #names[i])
  end
  return table.concat(rows, "\n"):gsub(" +\n", "\n") .. (#names > MOST_LISTED and "\n..." or "")
end

---@param session lk.Session
---@param text string
---@return string[] names
local function names_for(session, text)
  local ranks = ranges.split_target(text, session.connection.size) or session.targets
  local expression, separator = text:gsub("%[(%d+)%]", ".%1"):match("([%a_][%w_.]*)([.:])[%w_]*$")
  local path = {}
  for field in (expression and not expression:find("%.$") and expression:gsub("^.*%.%.", "") or ""):gmatch("[^.]+") do
    path[#path + 1] = field
  end
  for _, rank in ipairs(ranks) do
    if session.connection.stops[rank] then
      local request = { verb = "complete", path = path, methods = separator == ":" }
      return (session.connection:ask_all({ rank }, request, 1)[rank] or {}).names or {}
    end
  end
  return {}
end

--- Returns the text to insert, or else a list of the choices.
---@param session lk.Session
---@param commands string[]
---@param text string before the cursor
---@return string?, string?
return function(session, commands, text)
  local start, matches, listed = text:match("[%w_]*$"), {}, {}
  for _, name in ipairs(text:find("^%s*:%a*$") and commands or names_for(session, text)) do
    if name:sub(1, #start) == start and not listed[name] then
      matches[#matches + 1], listed[name] = name, true
    end
  end
  table.sort(matches)
  local common = matches[1] or start
  while matches[1] and matches[#matches]:sub(1, #common) ~= common do
    common = common:sub(1, -2)
  end
  if #common > #start then
    return common:sub(#start + 1)
  end
  return nil, #matches > 1 and columns(matches) or nil
end
