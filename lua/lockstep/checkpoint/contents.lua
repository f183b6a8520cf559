--- What saving and loading both need to know of a script's table.
local check = require("lockstep.check")
local errors = require("lockstep.errors")
local ordered_pairs = require("lockstep.pairs")
local registry = require("lockstep.nn.registry")
local tree = require("lockstep.checkpoint.tree")

local contents = {}

local path_kind = check.kind("a string with no NUL", function(value)
  return type(value) == "string" and not value:find("\0", 1, true)
end)

---@param name string
---@param path any
---@param given any
function contents.check(name, path, given)
  check.argument(name, "the path", path, path_kind)
  if type(given) ~= "table" or tree.is_object(given) then
    errors.raise(name, "expected a table such as { model = ddp, optimizer = opt }, got %s",
      type(given) == "table" and "one object" or errors.describe(given))
  end
  for key in next, given do
    if type(key) ~= "string" or not utf8.len(key) or key:find("\0", 1, true) then
      errors.raise(name, "each entry needs a name, as in { model = ddp }, but one key is %s", errors.describe(key))
    end
  end
end

--- The DDP wrappers among the modules and inside them, by key: "model", then "model#2" for a second within it.
---@param given table<string, any>
---@return table<string, lk.DDP>
function contents.wrappers(given)
  local DDP, wrappers = require("lockstep.nn.ddp"), {}
  for key, value in ordered_pairs(given) do
    local count = 0
    for _, module in ipairs(registry.is_module(value) and value:modules() or {}) do
      if rawequal(module.set_layout, DDP.set_layout) then
        count = count + 1
        wrappers[count == 1 and key or key .. "#" .. count] = module
      end
    end
  end
  return wrappers
end

return contents
