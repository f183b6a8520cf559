--- :help NAME. An op's text comes from its declaration, a Lua function's or class's from the comment above it, and
--- the rest from lockstep.shell.topics.
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local registry = require("lockstep.nn.registry")
local scope = require("lockstep.shell.scope")
local topics = require("lockstep.shell.topics")

---@class lk.Help
---@field usage string the arguments, in brackets
---@field text? string

--- Where a name that is not in scope may be found, with the prefix to show.
---@return table[]
local function namespaces()
  local lk = require("lockstep")
  local optimizer = getmetatable(lk.optim.SGD({ lk.zeros({}) }))
  return {
    { "lk.", lk },
    { "x:", core.tensor_methods },
    { "F.", lk.nn.functional },
    { "nn.", lk.nn },
    { "dist.", lk.dist },
    { "optim.", lk.optim },
    { "module:", lk.nn.Module },
    { "ddp:", lk.nn.DDP },
    { "opt:", optimizer },
    { "lk.autograd.", lk.autograd },
    { "lk.data.", lk.data },
    { "lk.console.", lk.console },
    { "nn.utils.", lk.nn.utils },
    { "nn.init.", lk.nn.init },
    { "nn.parallel.", lk.nn.parallel },
    { "optim.lr_scheduler.", lk.optim.lr_scheduler },
  }
end

---@param name string
---@return any value
---@return string name in full
local function resolve(name)
  local chunk = scope.compile((name:gsub(":", ".")))
  local ok, value = pcall(chunk or error)
  if ok and value ~= nil then
    return value, name
  end
  local prefix, last = name:match("^(.-)([%w_]*)$")
  local places, known = namespaces(), {}
  for _, namespace in ipairs(places) do
    if namespace[1] == prefix and rawget(namespace[2], last) ~= nil then
      return rawget(namespace[2], last), name
    end
  end
  for _, namespace in ipairs(places) do
    if rawget(namespace[2], last) ~= nil then
      return rawget(namespace[2], last), namespace[1] .. last
    end
    for key in next, namespace[2] do
      known[#known + 1] = type(key) == "string" and key or nil
    end
  end
  table.sort(known)
  error(("there is no %s; did you mean %s?"):format(name, errors.nearest(last, known)), 0)
end

--- A declared signature, as it is written in Lua: what follows the star goes in a table.
---@param op lk.Op
---@param is_method boolean
---@return lk.Help
local function from_op(op, is_method)
  local arguments, results = op.signature:match("^(.-) *%-> *(.*)$")
  local positional, options = arguments:match("^(.-),? *%*, *(.*)$")
  local function names(list)
    return ((", " .. list):gsub(", [%a_?]+ ", ", "):sub(3))
  end
  positional = names(positional or arguments):gsub(is_method and "^[^,]*,? ?" or "^$", "")
  options = options and ("%s{ %s }"):format(positional ~= "" and ", " or "", names(options)) or ""
  return { usage = ("(%s%s)%s"):format(positional, options, results ~= "" and " -> " .. results or ""), text = op.help }
end

---@param source string
---@return string[]
local function read_lines(source)
  local file <close> = source:find("^@") and io.open(source:sub(2)) or nil
  local lines = {}
  for line in (file and file:read("a") or ""):gmatch("([^\n]*)\n") do
    lines[#lines + 1] = line
  end
  return lines
end

--- The prose of the comment that ends above a line, then its parameters' types.
---@param lines string[]
---@param line integer
---@return string[] prose
---@return string[] parameters
local function comment_above(lines, line)
  local prose, parameters = {}, {}
  for above = line - 1, 1, -1 do
    local text = (lines[above] or ""):match("^%s*%-%-+ ?(.*)$")
    if not text then
      break
    elseif text:find("^@param [%w_.]+%?? .*[{ ]") then
      table.insert(parameters, 1, "  " .. text:sub(8):gsub("lk%.", ""))
    elseif not text:find("^@") then
      table.insert(prose, 1, text)
    end
  end
  return prose, parameters
end

---@param fn function
---@return function
local function unwrapped(fn)
  local _, inner = debug.getupvalue(fn, 1)
  return debug.getinfo(fn, "S").what == "C" and type(inner) == "function" and inner or fn
end

---@param fn function
---@param class_name? string
---@return lk.Help
local function from_source(fn, class_name)
  local info, names = debug.getinfo(fn, "Su"), {}
  local lines = read_lines(info.source)
  for i = 1, info.nparams do
    local name = debug.getlocal(fn, i)
    names[#names + 1] = name ~= "self" and name or nil
  end
  names[#names + 1] = info.isvararg and not (lines[info.linedefined + 1] or ""):find("check.nothing") and "..." or nil
  local prose, parameters = comment_above(lines, info.linedefined)
  for line, text in ipairs(class_name and #prose == 0 and lines or {}) do
    prose = text:find(':extend("' .. class_name .. '")', 1, true) and comment_above(lines, line) or prose
  end
  return {
    usage = info.what == "C" and "(...)" or ("(%s)"):format(table.concat(names, ", ")),
    text = table.concat(#prose > 0 and table.move(parameters, 1, #parameters, #prose + 1, prose) or {}, "\n"),
  }
end

--- A function may have several names, and a topic under any of them.
---@param value any
---@return lk.Help?
local function from_topics(value)
  for _, namespace in ipairs(namespaces()) do
    for key, member in next, namespace[2] do
      if rawequal(member, value) and topics[namespace[1] .. key] then
        return topics[namespace[1] .. key]
      end
    end
  end
end

---@param value table
---@return string
local function list_members(value)
  local names = {}
  for key in next, value do
    names[#names + 1] = type(key) == "string" and not key:find("^_") and key or nil
  end
  table.sort(names)
  return ((table.concat(names, " ") .. " "):gsub("(" .. ("."):rep(90) .. "%S*) ", "%1\n"):gsub("%s+$", ""))
end

---@param value any
---@param name string
---@return lk.Help
local function find(value, name)
  for _, op in ipairs(core.ops) do
    if op.call == value then
      return from_op(op, name:find(":") ~= nil)
    end
  end
  if registry.is_module(value) and not rawget(value, "class_name") then
    value = getmetatable(value)
  end
  local class_name = type(value) == "table" and rawget(value, "class_name") or nil
  if type(value) ~= "function" and not class_name then
    return { usage = "", text = type(value) == "table" and list_members(value) or "is " .. errors.describe(value) }
  end
  local commented = from_source(unwrapped(class_name and value.init or value), class_name)
  local topic = topics[name] or from_topics(value) or commented
  return { usage = topic.usage, text = topic.text or commented.text }
end

local help = { namespaces = namespaces }

---@param written string
---@return string
function help.text(written)
  if not written:find("^[%a_][%w_.:%[%]]*$") then
    error(("'%s' is not a name, such as dist.all_reduce or x:sum"):format(written), 0)
  end
  local value, name = resolve(written)
  local found = find(value, name)
  if found.text == "" and found.usage == "(...)" then
    return name .. " is written in C. Lua's own functions are in its manual: https://www.lua.org/manual/5.4/"
  end
  return name .. found.usage .. (found.text ~= "" and "\n" .. found.text or "")
end

return help
