--- The text of `:help NAME`, and the entries of docs/reference.md.
---
--- Help keeps no text of its own. An op's text comes from its declaration in C. Any other function's or class's text
--- comes from the comment above it, which is read from the library's source when help is first asked for.
---
--- A namespace is a table of public names, such as `nn.init` (namespaces.lua lists them). A usage is the list of
--- arguments as a script writes it. It comes from the function's parameters, unless the comment has a usage line
--- (usages.lua).
local algorithm_of = require("lockstep.optim.optimizer").algorithm_of
local core = require("lockstep.core")
local declarations = require("lockstep.help.declarations")
local errors = require("lockstep.errors")
local namespaces = require("lockstep.help.namespaces")
local registry = require("lockstep.nn.registry")
local substitutes = require("lockstep.pytorch.substitutes")
local usages = require("lockstep.help.usages")

local help = {}

---@param value any
---@return string?
local function class_name_of(value)
  return type(value) == "table" and rawget(value, "class_name") or nil
end

--- A class of optimizer is described by its usage line alone.
---@param value any
---@return boolean
local function is_optimizer_class(value)
  return algorithm_of(value) ~= nil
end

--- Returns the public names in a table, sorted.
---@param members table
---@return string[]
local function names_in(members)
  local names = {}
  for key in pairs(members) do
    names[#names + 1] = type(key) == "string" and not key:find("^_") and key or nil
  end
  table.sort(names)
  return names
end

--- Returns the names of a namespace's functions and classes, sorted.
---@param namespace lk.Namespace
---@return string[]
function help.callables(namespace)
  local names = {}
  for _, name in ipairs(names_in(namespace.members)) do
    local value = namespace.members[name]
    local is_class = (class_name_of(value) or is_optimizer_class(value)) and name ~= "super"
    names[#names + 1] = (type(value) == "function" or is_class) and name or nil
  end
  return names
end

---@param name string
---@param evaluate? fun(expression: string): any
---@return any value
---@return string name in full
local function resolve(name, evaluate)
  local ok, value = pcall(evaluate or error, (name:gsub(":", ".")))
  if ok and value ~= nil then
    return value, name
  end
  local prefix, last = name:match("^(.-)([%w_]*)$")
  for _, namespace in ipairs(namespaces) do
    if namespace.prefix == prefix and namespace.members[last] ~= nil then
      return namespace.members[last], name
    end
  end
  local known = {}
  for _, namespace in ipairs(namespaces) do
    for _, member in ipairs(names_in(namespace.members)) do
      if member == last then
        return namespace.members[last], namespace.prefix .. last
      end
      known[#known + 1] = member
    end
  end
  table.sort(known)
  local substitute = substitutes(prefix == "x:" and "Tensor:" or prefix == "" and "lk." or prefix, last)
  local advice = substitute and "; " .. substitute or errors.suggest(last, known, tostring)
  error(("there is no %s%s"):format(name, advice), 0)
end

--- A function may have several names, and its usage line may be under any of them.
---@param value any
---@return lk.Help?
local function usage_of(value)
  for _, namespace in ipairs(namespaces) do
    for key, member in next, namespace.members do
      if rawequal(member, value) and usages[namespace.prefix .. key] then
        return usages[namespace.prefix .. key]
      end
    end
  end
end

---@param value any
---@param name string in full
---@return lk.Help
function help.describe(value, name)
  for _, op in ipairs(core.ops) do
    if op.call == value or op.strict_call == value then
      return declarations.of_op(op, name:find(":") ~= nil)
    end
  end
  if registry.is_module(value) and not class_name_of(value) then
    value = getmetatable(value)
  end
  local class_name = class_name_of(value)
  local stated = usages[name] or usage_of(value)
  if stated and is_optimizer_class(value) then
    return stated
  elseif type(value) == "table" and not class_name then
    local listed = (table.concat(names_in(value), " ") .. " "):gsub("(" .. ("."):rep(90) .. "%S*) ", "%1\n")
    return { usage = "", text = (listed:gsub("%s+$", "")) }
  elseif type(value) ~= "function" and not class_name then
    return { usage = "", text = "is " .. errors.describe(value) }
  end
  local found = declarations.of_function(class_name and value.init or value, class_name)
  if stated then
    found.parameters = found.text == stated.text and found.parameters or nil
    found.usage, found.text = stated.usage, stated.text
  end
  return found
end

--- Returns the help for a name as the user wrote it.
---@param written string
---@param evaluate? fun(expression: string): any looks among the user's variables, which come before public names
---@return string
function help.text(written, evaluate)
  if not written:find("^[%a_][%w_.:%[%]]*$") then
    error(("'%s' is not a name, such as dist.all_reduce or x:sum"):format(written), 0)
  end
  local value, name = resolve(written, evaluate)
  local found = help.describe(value, name)
  if found.text == "" and found.usage == "(...)" then
    return name .. " is written in C. Lua's own functions are in its manual: https://www.lua.org/manual/5.4/"
  end
  local lines = { name .. found.usage .. ((found.results or "") ~= "" and " -> " .. found.results or "") }
  lines[2] = found.text ~= "" and found.text or nil
  for _, parameter in ipairs(found.parameters or {}) do
    lines[#lines + 1] = "  " .. parameter
  end
  return table.concat(lines, "\n")
end

return help
