--- :help NAME. An op's text comes from its declaration, a Lua function's or class's from the comment above it, and
--- the rest from lockstep.shell.topics.
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local registry = require("lockstep.nn.registry")
local scope = require("lockstep.shell.scope")

---@class lk.Help
---@field usage string the arguments, in brackets
---@field text string

--- Where a name that is not in scope may be found, with the prefix to show.
---@return table[]
local function namespaces()
  local lk = require("lockstep")
  local optimizer = getmetatable(lk.optim.SGD({ lk.zeros({}) }))
  return {
    { "lk.", lk }, { "x:", core.tensor_methods }, { "F.", lk.nn.functional }, { "nn.", lk.nn }, { "dist.", lk.dist },
    { "optim.", lk.optim }, { "module:", lk.nn.Module }, { "ddp:", lk.nn.DDP }, { "opt:", optimizer },
    { "lk.autograd.", lk.autograd }, { "lk.data.", lk.data }, { "lk.console.", lk.console }, { "nn.utils.", lk.nn.utils },
    { "nn.init.", lk.nn.init }, { "nn.parallel.", lk.nn.parallel }, { "optim.lr_scheduler.", lk.optim.lr_scheduler },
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
  local last, known = name:match("[%w_]*$"), {}
  for _, namespace in ipairs(namespaces()) do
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

---@param value any
---@param name string
---@return lk.Help
local function find(value, name)
  local topics, last = require("lockstep.shell.topics"), name:match("[%w_]*$")
  for _, op in ipairs(core.ops) do
    if op.call == value then
      return from_op(op, name:find(":") ~= nil)
    end
  end
  for _, namespace in ipairs(namespaces()) do
    for key, member in next, namespace[2] do
      local topic = rawequal(member, value) and topics[namespace[1] .. key]
      if topic and (key == last or not topics[namespace[1] .. last]) then
        return { usage = topic[1], text = topic[2] }
      end
    end
  end
  local class = type(value) == "table" and (registry.is_module(value) and getmetatable(value) or value)
  if type(value) == "function" then
    return from_source(unwrapped(value))
  elseif class and rawget(class, "class_name") then
    return from_source(unwrapped(class.init), class.class_name)
  end
  local names = {}
  for key in next, class or {} do
    names[#names + 1] = type(key) == "string" and not key:find("^_") and key or nil
  end
  table.sort(names)
  local listing = (table.concat(names, " ") .. " "):gsub("(" .. ("."):rep(90) .. "%S*) ", "%1\n")
  return { usage = "", text = #names > 0 and listing:gsub("%s+$", "") or "is " .. errors.describe(value) }
end

local help = { namespaces = namespaces, find = find }

---@param written string
---@return string
function help.text(written)
  if not written:find("^[%a_][%w_.:%[%]]*$") then
    error(("'%s' is not a name, such as dist.all_reduce or x:sum"):format(written), 0)
  end
  local value, name = resolve(written)
  local found = find(value, name)
  return name .. found.usage .. (found.text ~= "" and "\n" .. found.text or "")
end

return help
