--- Finds what saving and loading both need to know of a script's table.
local check = require("lockstep.check")
local core = require("lockstep.core")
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

--- Returns the DDP wrappers among the modules and inside them, by key: "model", then "model#2" for a second within it.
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

--- Returns any text as ASCII, which JSON can hold.
---@param text string
---@return string
function contents.printable(text)
  return (text:gsub("[^ -~]", function(byte)
    return ("\\%03d"):format(byte:byte())
  end))
end

---@param name string of a tensor
---@return boolean
function contents.is_batch_statistic(name)
  local last = name:match("[^.]*$")
  return last == "running_mean" or last == "running_var" or last == "num_batches_tracked"
end

---@alias lk.NamedTensor { name: string, tensor: lk.Tensor, in_module: boolean }

--- Returns the tensors that the modules save, and then those that are given bare or in plain tables. A tied one comes
--- once for each of its names.
---@param given table<string, any>
---@return lk.NamedTensor[]
function contents.tensors(given)
  local list, seen = {}, {}
  for key, value in ordered_pairs(given) do
    for _, entry in ipairs(registry.is_module(value) and registry.entries(value) or {}) do
      local name = contents.printable(key .. "." .. entry.name)
      list[#list + 1] = entry.saved and { name = name, tensor = entry.value, in_module = true } or nil
    end
  end
  local function add(value, path, depth)
    if core.is_tensor(value) then
      list[#list + 1] = { name = contents.printable(path), tensor = value, in_module = false }
    elseif type(value) == "table" and not seen[value] and not tree.is_object(value) and depth <= tree.DEEPEST then
      seen[value] = true
      for key, entry in ordered_pairs(value) do
        if type(entry) == "table" or type(entry) == "userdata" then
          add(entry, depth == 0 and key or ("%s.%s"):format(path, key), depth + 1)
        end
      end
    end
  end
  add(given, "", 0)
  return list
end

return contents
