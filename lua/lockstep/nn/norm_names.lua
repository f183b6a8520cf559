--- Gives batch normalisation layers names that are the same on every rank. A SyncBatchNorm's collective carries its
--- name, so that two different layers of the same width cannot be matched with each other.
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local registry = require("lockstep.nn.registry")

local norm_names = {}

local LONGEST_PATH = 40 -- The name must fit in the purpose of a collective, and in that of its backward.

local layer_count = 0
local serials = setmetatable({}, { __mode = "k" }) -- This numbers the layers in order of creation.
local wrapped_names = setmetatable({}, { __mode = "k" })
local unwrapped_names = setmetatable({}, { __mode = "k" })
local wrapper_counts = setmetatable({}, { __mode = "k" }) -- This counts the wrappers of each group.

--- Shortens a long path to its end, and a hash of the rest.
---@param path string
---@return string
local function shortened(path)
  if #path <= LONGEST_PATH then
    return path
  end
  local hash = 0
  for i = 1, #path do
    hash = (hash * 31 + path:byte(i)) & 0xffffffff
  end
  return ("%08x...%s"):format(hash, path:sub(11 - LONGEST_PATH))
end

---@param layer lk.Module
function norm_names.add_layer(layer)
  layer_count = layer_count + 1
  serials[layer] = layer_count
end

--- Names the layers of a model that DDP wraps. Wrapping is collective, so the ranks agree on these names, whatever
--- other layers each has built.
---@param module lk.Module
---@param group lk.Group
function norm_names.add_wrapped_model(module, group)
  local number = (wrapper_counts[group] or 0) + 1
  wrapper_counts[group] = number
  for path, layer in module:named_modules() do
    if serials[layer] then
      wrapped_names[layer] = ("SyncBatchNorm%s%s"):format(path ~= "" and " " .. shortened(path) or "",
        (number > 1 or path == "") and " in DDP wrapper " .. number or "")
      -- A rank that skips the layer meets the others' gather with a call of its backward. The gathers make each host
      -- wait for its peers anyway, so it costs little to verify those calls before a GPU gets them.
      if layer.is_synchronised then
        core.verify_series(group)
      end
    end
  end
end

--- Returns a layer's position among the unwrapped layers that its collective could be confused with. A copy that one
--- rank made for evaluation does not count, whether it has been dropped or is in eval mode.
---@param layer lk.Module
---@return integer
local function place_among_unwrapped(layer)
  collectgarbage()
  local place = 1
  for other, serial in next, serials do
    local is_rival = other.training and other.pooling == layer.pooling and other.process_group == layer.process_group
    if is_rival and serial < (serials[layer] or 0) and not wrapped_names[other] then
      place = place + 1
    end
  end
  return place
end

--- Returns the layer's name. It must be called from the layer's forward.
---@param layer lk.Module
---@return string
function norm_names.of(layer)
  layer = registry.original(layer)
  if not wrapped_names[layer] and not unwrapped_names[layer] then
    local path = (errors.describe_layer() or ""):match("^layer (.*), ")
    unwrapped_names[layer] = ("SyncBatchNorm %s#%d"):format(path and shortened(path) .. " " or "",
      place_among_unwrapped(layer))
  end
  return wrapped_names[layer] or unwrapped_names[layer]
end

return norm_names
