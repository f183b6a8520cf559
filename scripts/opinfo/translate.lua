--- Turns a recorded Python call into the Lua that docs/pytorch.md tells a user to write. It goes by PyTorch's names
--- for the parameters, and never reads Lockstep's declarations, so a parameter that counts wrongly here shows.
local json = require("lockstep.json")
local lk = require("lockstep")

local translate = {}

---@param words string
---@return table<string, true>
local function set_of(words)
  local set = {}
  for word in words:gmatch("%S+") do
    set[word] = true
  end
  return set
end

--- PyTorch's names for dimensions and positions, to which a user adds 1.
local POSITIONS = set_of("dim dims dim0 dim1 dim2 start_dim end_dim dimension axis source destination dims_self "
  .. "dims_other index indices start")

--- Some of those names also stand for counts, and for the start of a range of values.
---@param op string
---@param name string
---@param value any
---@return boolean
local function is_position(op, name, value)
  local is_count = name == "dims" and (op == "tile" or op == "repeat")
    or type(value) == "number" and (name == "indices" or op == "tensordot")
  return POSITIONS[name] and not is_count and not (name == "start" and (op == "arange" or op:find("space$")))
end

--- A Python slice as a range, which includes both ends.
---@param slice any[]
---@return integer[]
local function range(slice)
  local start, stop, step = table.unpack(slice)
  if start == json.null and stop == json.null and step == json.null then
    return {}
  end
  local first = start == json.null and 1 or start < 0 and start or start + 1
  local last = stop == json.null and -1 or stop < 0 and stop - 1 or stop
  return { first, last, step ~= json.null and step or nil }
end

--- The key of x[...].
---@param encoded any
---@param reader lk.OpInfoReader
---@return any
local function index_key(encoded, reader)
  local key = {}
  for i, entry in ipairs(type(encoded) == "table" and encoded.is_tuple and encoded.list or { encoded }) do
    if entry == json.null then
      error("there is no index that adds a dimension", 0)
    elseif type(entry) == "table" and entry.list then
      key[i] = lk.tensor(reader:value(entry), { dtype = "int64", device = reader.device })
    elseif type(entry) == "table" and (entry.slice or entry.ellipsis) then
      key[i] = entry.slice and range(entry.slice) or "..."
    else
      key[i] = reader:value(entry, true)
    end
  end
  return key
end

--- The operators and fields, and the names that docs/pytorch.md spells in another way.
local SPELLINGS = {
  __radd__ = function(x, y) return y + x end,
  __rsub__ = function(x, y) return y - x end,
  __rmul__ = function(x, y) return y * x end,
  __rdiv__ = function(x, y) return y / x end,
  __rmod__ = function(x, y) return y % x end,
  __rpow__ = function(x, y) return y ^ x end,
  __rand__ = function(x, y) return y & x end,
  __ror__ = function(x, y) return y | x end,
  __rxor__ = function(x, y) return y ~ x end,
  __rmatmul__ = function(x, y) return y:matmul(x) end,
  __getitem__ = function(x, key) return x[key] end,
  ["repeat"] = function(x, ...) return x:tile(...) end,
}

local FIELDS = set_of("T mT H mH")

--- The function that stands for an OpInfo's name, or nil if Lockstep has none.
---@param op string
---@return function?
function translate.callee(op)
  local sample = lk.ones({ 2, 2 }) ---@type any
  if FIELDS[op] then
    return sample[op] and function(x) return x[op] end
  end
  local found = lk ---@type any
  for part in op:gmatch("[^.]+") do
    found = type(found) == "table" and found[part] or nil
  end
  for _, candidate in ipairs({ SPELLINGS[op] or false, found or false, sample[op] }) do
    if type(candidate) == "function" then
      return candidate
    end
  end
  return nil
end

--- Makes Lua values of recorded ones.
---@class lk.OpInfoReader
---@field vectors table<string, lk.Tensor> the elements of all tensors, by dtype
---@field device string
---@field leaves lk.Tensor[] the tensors made so far that require a gradient
local Reader = {}
Reader.__index = Reader

---@param vectors table<string, lk.Tensor>
---@param device string
---@return lk.OpInfoReader
function translate.reader(vectors, device)
  return setmetatable({ vectors = vectors, device = device, leaves = {} }, Reader)
end

--- A recorded tensor, on the CPU and outside any graph.
---@param encoded table
---@return lk.Tensor
function Reader:stored(encoded)
  local count = 1
  for _, size in ipairs(encoded.shape) do
    count = count * size
  end
  if count == 0 then
    return lk.zeros(encoded.shape, { dtype = encoded.tensor })
  end
  return self.vectors[encoded.tensor]:narrow(1, encoded.first + 1, count):view(encoded.shape)
end

local NOT_FINITE = { inf = math.huge, ["-inf"] = -math.huge, nan = 0 / 0 }

---@param encoded any
---@param counts_from_one? boolean
---@return any
function Reader:value(encoded, counts_from_one)
  if encoded == json.null then
    return nil
  elseif encoded == "cpu" then
    return self.device
  elseif type(encoded) ~= "table" then
    return counts_from_one and math.type(encoded) == "integer" and encoded >= 0 and encoded + 1 or encoded
  elseif encoded.tensor then
    local tensor = self:stored(encoded):clone():to(self.device)
    if encoded.requires_grad then
      table.insert(self.leaves, tensor:requires_grad_())
    end
    return tensor
  elseif encoded.list then
    local list = {}
    for i, item in ipairs(encoded.list) do
      list[i] = self:value(item, counts_from_one)
    end
    return list
  end
  return NOT_FINITE[encoded.float] or error("Lua cannot pass " .. (encoded.foreign or "a slice"), 0)
end

--- The arguments in PyTorch's order, with the keyword arguments in a last table.
---@param op string
---@param call table
---@return table arguments as table.pack gives them
function Reader:arguments(op, call)
  if op == "__getitem__" then
    return table.pack(self:value(call.args[1]), index_key(call.args[2], self))
  end
  local arguments, options = { n = #call.args }, {}
  for i, encoded in ipairs(call.args) do
    local counts_from_one = false
    for _, name in ipairs(call.names[i] or {}) do
      counts_from_one = counts_from_one or is_position(op, name, encoded)
    end
    arguments[i] = self:value(encoded, counts_from_one)
  end
  for name, encoded in lk.pairs(call.kwargs) do
    options[name == "end" and "stop" or name] = self:value(encoded, is_position(op, name, encoded))
  end
  if next(options) then
    arguments.n = arguments.n + 1
    arguments[arguments.n] = options
  end
  return arguments
end

--- A value as it would be written in Lua, with a tensor as its dtype and shape.
---@param value any
---@return string
function translate.text(value)
  if lk.is_tensor(value) then
    return ("%s[%s]"):format(value.dtype, table.concat(value.shape, ", "))
  elseif type(value) ~= "table" then
    return type(value) == "string" and ("%q"):format(value) or tostring(value)
  end
  local items = {}
  for i = 1, value.n or 0 do
    items[i] = translate.text(value[i])
  end
  for key, item in lk.pairs(value.n and {} or value) do
    items[#items + 1] = (type(key) == "string" and key .. " = " or "") .. translate.text(item)
  end
  return (value.n and "(%s)" or "{%s}"):format(table.concat(items, ", "))
end

return translate
