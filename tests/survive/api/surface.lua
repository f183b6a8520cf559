-- Finds what scripts can call by walking the library, so that there is no list to keep up.
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local lk = require("lockstep")
local process = require("support.process")

local surface = {}

local function read_all(folder, pattern, texts)
  for _, name in ipairs(core.list_folder(folder)) do
    if name:find(pattern) then
      texts[#texts + 1] = process.read_file(folder .. "/" .. name)
    elseif not name:find("%.") then
      read_all(folder .. "/" .. name, pattern, texts)
    end
  end
  return table.concat(texts, "\n")
end

-- A table that loads its members on first use cannot list them. But each is spelt somewhere in the library.
local words = {}
for word in read_all(errors.library_source:sub(2), "%.lua$", {}):gmatch("%a[%w_]*") do
  words[word] = true
end
for _, op in ipairs(core.ops) do
  words[op.name] = true
end

local function index(holder, name)
  return holder[name]
end

local function add_members(found, holder, receiver)
  local metatable = debug.getmetatable(holder)
  local fallback = metatable and rawget(metatable, "__index")
  if type(fallback) == "table" then
    add_members(found, fallback, receiver)
  elseif fallback then
    for word in next, words do
      local exists, member = pcall(index, receiver, word)
      found[word] = exists and member or found[word]
    end
  end
  for name, member in next, type(holder) == "table" and holder or {} do
    if type(name) == "string" and name:find("^%a[%w_]*$") then
      found[name] = member
    end
  end
  return found
end

--- By name: its own, those that it inherits, and those that it makes on demand.
function surface.members(value)
  return add_members({}, value, value)
end

function surface.is_callable(value)
  local metatable = debug.getmetatable(value)
  return type(value) == "function" or metatable ~= nil and rawget(metatable, "__call") ~= nil
end

--- The same for every closure of one function. Nil for one that is not the library's.
function surface.origin(fn)
  local wrapped = debug.getinfo(fn, "S").what == "C" and select(2, debug.getupvalue(fn, 1))
  local info = debug.getinfo(type(wrapped) == "function" and wrapped or fn, "S")
  if info.what == "C" or info.source:find(errors.library_source, 1, true) then
    return info.source .. ":" .. info.linedefined
  end
end

--- Calls visit(expression, value) for all that `lk` holds, and all in the modules that the manual has scripts require.
function surface.walk(manual, visit)
  local roots, seen = { lk = lk }, {}
  for module in read_all(manual, "%.md$", {}):gmatch('require ?%(?"(lockstep%.[%w_.]+)"') do
    roots[("require(%q)"):format(module)] = require(module)
  end
  local function descend(expression, value)
    visit(expression, value)
    if type(value) == "table" and not surface.is_callable(value) and not seen[value] then
      seen[value] = true
      for name, member in lk.pairs(surface.members(value)) do
        descend(expression .. "." .. name, member)
      end
    end
  end
  for expression, root in lk.pairs(roots) do
    descend(expression, root)
  end
end

return surface
