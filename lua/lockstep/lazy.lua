--- Lets a namespace load its rarely used members when one is first named, so that scripts start quickly.
local lazy = {}

--- For each namespace, this maps a module that has not been loaded to its members' names, separated by white space.
---@type table<table, table<string, string>>
local pending = setmetatable({}, { __mode = "k" })

---@param namespace table
---@param module string
local function load_module(namespace, module)
  for name, member in next, (require(module)) do
    if rawget(namespace, name) == nil then -- a script may have put its own there
      rawset(namespace, name, member)
    end
  end
  pending[namespace][module] = nil
end

--- Returns a member, and loads it if need be. It is nil if the namespace has none of that name.
---@param namespace table
---@param name any
---@return any
function lazy.find(namespace, name)
  for module, names in next, type(name) == "string" and pending[namespace] or {} do
    for known in names:gmatch("%S+") do
      if known == name then
        load_module(namespace, module)
        return rawget(namespace, name)
      end
    end
  end
  return rawget(namespace, name)
end

--- Loads all that a namespace still lacks, and returns it. Any other value is returned as it is.
---@generic T
---@param namespace T
---@return T
function lazy.complete(namespace)
  for module in next, pending[namespace] or {} do
    load_module(namespace, module)
  end
  return namespace
end

local Namespace = { __index = lazy.find }

function Namespace.__pairs(namespace)
  local members = {}
  for name, member in next, lazy.complete(namespace) do
    members[name] = member
  end
  return require("lockstep.pairs")(members)
end

--- Gives a namespace the members of some modules, each of which returns a table of them.
---@generic T
---@param namespace T
---@param modules table<string, string> for each module, its members' names
---@return T
function lazy.extend(namespace, modules)
  pending[namespace] = modules
  return setmetatable(namespace, Namespace)
end

return lazy
