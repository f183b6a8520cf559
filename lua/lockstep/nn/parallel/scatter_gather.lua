--- Cuts a batch into parts for several devices, and joins their results. Both steps look inside plain tables, and both
--- are differentiable.
local check = require("lockstep.check")
local core = require("lockstep.core")
local devices = require("lockstep.nn.parallel.devices")
local errors = require("lockstep.errors")
local ops = require("lockstep.ops")
local ordered_pairs = require("lockstep.pairs")
local repeats = require("lockstep.repeats")
local read_settings = require("lockstep.settings")

local DIM = { { "dim", check.integer, default = 1 } }
local DEEPEST = 1000

---@param caller string
---@param depth integer
local function check_depth(caller, depth)
  if depth > DEEPEST + 2 then -- DataParallel adds a list of replicas, and one of values
    errors.raise(caller, "a table holds itself, or tables are nested deeper than %d", DEEPEST)
  end
end

---@param value any
---@return boolean
local function is_plain_table(value)
  return type(value) == "table" and getmetatable(value) == nil
end

--- Lists the tensors in a value, and refuses a table that holds both a tensor and itself.
---@param caller string
---@param value any
---@return lk.Tensor[] tensors
---@return table<any, boolean> holds_tensors for each plain table
local function find_tensors(caller, value)
  local tensors, holds, open, cyclic = {}, {}, {}, {}
  local function search(item, depth)
    if core.is_tensor(item) then
      tensors[#tensors + 1] = item
      return true
    elseif not is_plain_table(item) then
      return false
    elseif holds[item] ~= nil then
      cyclic[item] = cyclic[item] or open[item]
      return holds[item]
    end
    check_depth(caller, depth)
    holds[item], open[item] = false, true
    for _, inner in ordered_pairs(item) do
      holds[item] = search(inner, depth + 1) or holds[item]
    end
    open[item] = nil
    if holds[item] and cyclic[item] then
      errors.raise(caller, "a table of tensors contains itself")
    end
    return holds[item]
  end
  search(value, 1)
  local problem = repeats.problem(value, holds)
  if problem then
    errors.raise(caller, "%s", problem)
  end
  return tensors, holds
end

--- Parts are cut as by `chunk`, so there may be fewer than devices. Scalars and other values go to every part.
---@usage nn.parallel.scatter(value, devices, { dim = 1 })
---@param value any
---@param list (string|integer)[]
---@param options? integer|{ dim?: integer }
---@return any[] parts each shaped like `value`
local function scatter(value, list, options)
  local targets, dim = devices.resolve_all("scatter", list), read_settings("scatter", DIM, options).dim
  local tensors, holds_tensors = find_tensors("scatter", value)
  local chunks, first = {}, nil
  for _, tensor in ipairs(tensors) do
    if tensor:dim() > 0 then
      chunks[tensor], first = tensor:chunk(tensor:size(dim) > 0 and #targets or 1, dim), first or tensor
      if #chunks[tensor] ~= #chunks[first] then
        errors.raise("scatter", "along dimension %d, shape [%s] makes %d parts but shape [%s] makes %d; every tensor "
          .. "is cut, so keep one that is not a batch in a buffer", dim, table.concat(first.shape, ", "),
          #chunks[first], table.concat(tensor.shape, ", "), #chunks[tensor])
      end
    end
  end
  local function part_of(item, i)
    if core.is_tensor(item) then
      return (chunks[item] and chunks[item][i] or item):to(targets[i])
    elseif not holds_tensors[item] then
      return item
    end
    local part = {}
    for key, inner in ordered_pairs(item) do
      part[key] = part_of(inner, i)
    end
    return part
  end
  local parts = {}
  for i = 1, first and #chunks[first] or #targets do
    parts[i] = part_of(value, i)
  end
  return parts
end

---@class lk.Gathering
---@field count integer
---@field device string?
---@field dim integer

---@param how lk.Gathering
---@param tensors lk.Tensor[]
---@return lk.Tensor
local function join_tensors(how, tensors)
  local moved = {}
  for i, tensor in ipairs(tensors) do
    moved[i] = tensor:to(how.device or tensors[1].device)
  end
  return tensors[1]:dim() == 0 and ops.stack(moved) or ops.cat(moved, how.dim)
end

---@param how lk.Gathering
---@param values any[] one from each replica, which may be nil
---@param path string
---@param depth integer
---@return any
local function join(how, values, path, depth)
  local first, identical = values[1], true
  local is_like = core.is_tensor(first) and core.is_tensor or is_plain_table(first) and is_plain_table
  for i = 2, how.count do
    identical = identical and rawequal(values[i], first)
    if not (is_like and is_like(values[i]) or rawequal(values[i], first)) then
      errors.raise("gather", "%s is %s from replica 0 but %s from replica %d; only tensors may differ", path,
        errors.describe(first), errors.describe(values[i]), i - 1)
    end
  end
  if core.is_tensor(first) then
    return join_tensors(how, values)
  elseif not is_like or identical and #find_tensors("gather", first) == 0 then
    return first
  end
  check_depth("gather", depth)
  local columns, joined = {}, {}
  for i, value in ipairs(values) do
    for key, item in next, value do
      columns[key] = columns[key] or {}
      columns[key][i] = item
    end
  end
  for key, column in ordered_pairs(columns) do
    joined[key] = join(how, column, (type(key) == "string" and "%s.%s" or "%s[%s]"):format(path, key), depth + 1)
  end
  return joined
end

--- Tensors are joined along `dim`, and scalars into a vector. Any other value must be the same in every output.
---@usage nn.parallel.gather(outputs, device, { dim = 1 })
---@param outputs any[]
---@param device? string|integer by default, where the first output is
---@param options? integer|{ dim?: integer }
---@return any
local function gather(outputs, device, options)
  if #check.argument("gather", "the outputs", outputs, check.list) == 0 then
    errors.raise("gather", "the list of outputs is empty")
  end
  find_tensors("gather", outputs)
  return join({
    count = #outputs,
    device = device and devices.resolve("gather", device),
    dim = read_settings("gather", DIM, options).dim,
  }, outputs, "output", 1)
end

return { scatter = scatter, gather = gather }
