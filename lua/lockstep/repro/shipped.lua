--- Finds the reproductions that come with Lockstep.
local core = require("lockstep.core")

local shipped = {}

local FOLDER = require("lockstep.installation").share() .. "/scripts/repro"

---@param name string
---@return string
function shipped.path(name)
  return ("%s/%s.lua"):format(FOLDER, name)
end

--- Sorts the f series first, and then by number, so that r2 comes before r10.
---@param name string
---@return string
local function sort_key(name)
  return (name:gsub("^f", " "):gsub("%d+", function(digits)
    return ("%09d"):format(digits)
  end))
end

---@return string[]
function shipped.names()
  local names = {}
  for _, file in ipairs(core.list_folder(FOLDER)) do
    names[#names + 1] = file:match("^(%w.*)%.lua$")
  end
  if #names == 0 then
    error("there are no reproductions in " .. FOLDER, 0)
  end
  table.sort(names, function(a, b)
    return sort_key(a) < sort_key(b)
  end)
  return names
end

--- Returns every name for each reproduction, in lower case. "f1-gradient-count" is also "f1" and "gradient-count".
---@return table<string, string> names by spelling
function shipped.spellings()
  local names = {}
  for _, name in ipairs(shipped.names()) do
    local case, subject = name:match("^(%a%d+)%-(.+)$")
    names[name], names[case or name], names[subject or name] = name, name, name
  end
  return names
end

return shipped
