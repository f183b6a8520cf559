--- Hashes the arguments of a forward, however its tables nest.
local core = require("lockstep.core")
local registry = require("lockstep.nn.registry")

local digest = {}

--- Arguments with more values than this are not compared, which also ends the search of a table that holds itself.
local MOST_VALUES = 256

--- This lists what a forward was given.
---@class lk.Inputs
---@field tensors lk.Tensor[]
---@field places integer[] for each tensor, a hash of where it was among the arguments
---@field plain integer a hash of the other values
---@field values integer how many there were
---@field bytes integer in the tensors
---@field on_gpu boolean
---@field is_opaque boolean a value, such as a function, cannot be compared with another rank's

---@param a integer
---@param b integer
---@return integer
local function mix(a, b)
  local product = (a * 31 ~ b) * 0x9e3779b97f4a7c15
  return product ~ product >> 29
end

--- Reading a GPU's tensor waits for the GPU, so a tensor that has not been written since is not read again.
---@type table<lk.Tensor, { version: integer, hash: integer }>
local known = setmetatable({}, { __mode = "k" })

---@param value number|string|boolean
---@return integer
local function hash_plain(value)
  if type(value) == "string" then
    return #value <= 7 and ("i8"):unpack(value .. "\1\0\0\0\0\0\0\0")
      or core.fingerprint(core.from_bytes(value, { #value }, "uint8"))
  elseif type(value) == "boolean" then
    return value and 1 or 0
  end
  return math.tointeger(value) or (("i8"):unpack(("d"):pack(value)))
end

local PLAIN = { number = true, string = true, boolean = true }

--- Sums do not depend on the order of a table's keys, which differs between processes.
---@param inputs lk.Inputs
---@param value any
---@param place integer
local function add(inputs, value, place)
  inputs.values = inputs.values + 1
  if inputs.values > MOST_VALUES then
    inputs.is_opaque = true
  elseif core.is_tensor(value) and not core.is_freed(value) then
    local count = #inputs.tensors + 1
    inputs.tensors[count], inputs.places[count] = value, place
    inputs.bytes = inputs.bytes + value:numel() * value:element_size()
    inputs.on_gpu = inputs.on_gpu or not value.device:find("^cpu")
  elseif PLAIN[type(value)] then
    inputs.plain = inputs.plain + mix(place, hash_plain(value))
  elseif type(value) == "table" and not registry.is_module(value) then
    for key, entry in next, value do
      add(inputs, entry, mix(place, PLAIN[type(key)] and hash_plain(key) or 0))
      if inputs.is_opaque then
        return
      end
    end
  elseif value ~= nil and type(value) ~= "table" then
    inputs.is_opaque = true
  end
end

--- Lists the arguments, without reading any tensor's elements.
---@return lk.Inputs
function digest.list(...)
  local inputs = { tensors = {}, places = {}, plain = 0, values = 0, bytes = 0, on_gpu = false, is_opaque = false }
  for i = 1, select("#", ...) do
    add(inputs, (select(i, ...)), i)
  end
  return inputs
end

--- A learned tensor, or one that is computed from weights, changes even if the batch does not. So it counts towards
--- `whole`, which decides whether ranks are equal, but not towards `batch`, which decides whether the batch is new.
---@param inputs lk.Inputs
---@return integer whole
---@return integer batch
---@return boolean read_any
function digest.hash(inputs)
  local whole, batch, read_any = inputs.plain, 0, false
  for i, tensor in ipairs(inputs.tensors) do
    local version, earlier = core.version(tensor), known[tensor]
    local hash = earlier and earlier.version == version and earlier.hash
    if not hash then
      hash, read_any = mix(tensor:numel(), core.tensor_digest(tensor, "forward")), true
      known[tensor] = (inputs.on_gpu or tensor.requires_grad) and { version = version, hash = hash } or nil
    end
    hash = mix(inputs.places[i], hash)
    local is_learned = tensor.requires_grad and (earlier or not tensor.is_leaf)
    whole, batch = whole + hash, is_learned and batch or batch + hash
  end
  return whole, batch, read_any
end

digest.mix = mix

return digest
