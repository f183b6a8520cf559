--- Joins the ranks' batches into the one that a single process would have. Where each rank has padded its rows to its
--- own length, they must be padded further, and nothing says with what. So the likely values are tried on a rank's
--- share, until some leave its gradients as they were.
local calls = require("lockstep.dist.calls")
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local groups = require("lockstep.dist.groups")
local objects = require("lockstep.dist.objects")
local ops = require("lockstep.ops")
local is_plain_table = require("lockstep.shape").is_plain_table
local ordered_pairs = require("lockstep.pairs")

--- Each padding that is tried costs a forward and a backward on rank 0.
local MOST_TRIES = 32

local IGNORE_INDEX = -100

--- A field is one tensor of the batch, with every rank's part of it.
---@class lk.BatchField
---@field parts lk.Tensor[] by rank
---@field shape integer[] the greatest size in each dimension
---@field is_ragged boolean the ranks that have rows differ in a later dimension
local Field = {}

---@class lk.GatheredBatch
---@field layout any[] the batch, with a field in place of each tensor
---@field fields lk.BatchField[]
local Batch = {}
Batch.__index = Batch

---@param shape integer[]
---@param first integer
---@return integer
local function product(shape, first)
  local count = 1
  for dim = first, #shape do
    count = count * shape[dim]
  end
  return count
end

--- This is collective.
---@param own lk.Tensor
---@return lk.BatchField
local function gather_field(own)
  local purpose = "dist.verify's batch"
  local shapes = objects.exchange("verify", { table.unpack(own.shape) }, groups.world(), purpose)
  local all = calls.run(own:detach():flatten(), "all_gather", groups.world(), nil, purpose)
  local field, first, model = setmetatable({ parts = {}, is_ragged = false }, Field), 1, nil
  for i, shape in ipairs(shapes) do
    field.parts[i], first = all:narrow(1, first, product(shape, 1)):reshape(shape), first + product(shape, 1)
    if shape[1] > 0 and not model then
      model, field.shape = i, { table.unpack(shape) }
    elseif shape[1] > 0 and #shape ~= #field.shape then
      errors.raise("verify", "a tensor of the batch has %d dimensions on rank %d, but %d on rank %d", #field.shape,
        model - 1, #shape, i - 1)
    end
    for dim = 2, shape[1] > 0 and #shape or 0 do
      field.is_ragged = field.is_ragged or shape[dim] ~= field.shape[dim]
      field.shape[dim] = math.max(field.shape[dim], shape[dim])
    end
  end
  field.shape = field.shape or shapes[1]
  return field
end

--- Returns a copy of nested plain tables, in which `change` has replaced every other value.
---@param value any
---@param change fun(value: any): any
---@return any
local function map(value, change)
  if not is_plain_table(value) then
    return change(value)
  end
  local copy = {}
  for key, entry in ordered_pairs(value) do
    copy[key] = map(entry, change)
  end
  return copy
end

---@param field lk.BatchField
---@param part lk.Tensor
---@param value number?
---@return lk.Tensor
local function pad(field, part, value)
  local shape = { #part, table.unpack(field.shape, 2) }
  if part:numel() == product(shape, 1) then
    return part:reshape(shape)
  end
  local padded = ops.full(shape, assert(value), { dtype = part.dtype, device = part.device })
  local corner = padded
  for dim = 2, #shape do
    corner = corner:narrow(dim, 1, part.shape[dim])
  end
  corner:copy_(part)
  return padded
end

--- Returns the values that may be padding, the likeliest first: a negative label that ends some row, then 0, then the
--- commonest value at the end of a row.
---@param field lk.BatchField
---@return number[]
local function candidates_for(field)
  local seen, commonest = {}, nil
  for _, part in ipairs(field.parts) do
    local ends = part:numel() > 0 and part:reshape({ #part, -1 }):select(2, -1):to("float64"):tolist() or {}
    for _, value in ipairs(ends) do
      if value == value then
        seen[value] = (seen[value] or 0) + 1
        commonest = seen[value] > (seen[commonest] or 0) and value or commonest
      end
    end
  end
  local dtype = field.parts[1].dtype
  local may_be_labels = dtype == "int64" or dtype == "int32"
  local list, listed = {}, {}
  local function add(value)
    list[#list + 1], listed[value] = not listed[value] and (math.tointeger(value) or value) or nil, true
  end
  for _, value in ipairs(may_be_labels and { IGNORE_INDEX, -1 } or {}) do
    if seen[value] then
      add(value)
    end
  end
  for _, value in ipairs({ 0, commonest or 0, may_be_labels and IGNORE_INDEX or 0, dtype == "bool" and 1 or 0 }) do
    add(value)
  end
  return list
end

--- Returns every choice of one candidate for each field, those with the likeliest candidates first.
---@param fields lk.BatchField[]
---@return table<lk.BatchField, number>[]
local function choices_for(fields)
  local choices = { { values = {}, cost = 0, order = 1 } }
  for _, field in ipairs(fields) do
    local longer = {}
    for place, value in ipairs(field.is_ragged and candidates_for(field) or { 0 }) do
      for _, choice in ipairs(choices) do
        local values = setmetatable({ [field] = value }, { __index = choice.values })
        longer[#longer + 1] = { values = values, cost = choice.cost + place, order = #longer }
      end
    end
    table.sort(longer, function(a, b)
      return a.cost < b.cost or a.cost == b.cost and a.order < b.order
    end)
    choices = table.move(longer, 1, math.min(#longer, MOST_TRIES), 1, {})
  end
  for i, choice in ipairs(choices) do
    choices[i] = choice.values
  end
  return choices
end

---@param make fun(field: lk.BatchField): lk.Tensor
---@return any[]
function Batch:build(make)
  return map(self.layout, function(value)
    if getmetatable(value) == Field then
      return make(value)
    end
    return value
  end)
end

--- Returns whether the ranks hold different numbers of items.
---@return boolean
function Batch:is_uneven()
  for _, field in ipairs(self.fields) do
    for _, part in ipairs(field.parts) do
      if part:numel() ~= field.parts[1]:numel() then
        return true
      end
    end
  end
  return false
end

--- Returns the rank, from 1, whose share needs padding in the most tensors, or nil if none needs any.
---@return integer?
function Batch:shortest()
  local needs, shortest = {}, nil
  for _, field in ipairs(self.fields) do
    for i, part in ipairs(field.parts) do
      if part:numel() < #part * product(field.shape, 2) then
        needs[i] = (needs[i] or 0) + 1
        shortest = needs[i] > (needs[shortest] or 0) and i or shortest
      end
    end
  end
  return shortest
end

--- `try` runs the step on a batch as one process, and `agree` compares two of its results.
---@generic T
---@param try fun(batch: any[]): T
---@param agree fun(a: T, b: T): boolean
---@return any[] batch
---@return boolean padding_counts no padding was found that the loss ignores
function Batch:join(try, agree)
  local shortest, chosen, is_ignored = self:shortest(), nil, false
  if shortest then
    local unpadded = try(self:build(function(field)
      return field.parts[shortest]
    end))
    local choices = choices_for(self.fields)
    for _, values in ipairs(choices) do
      -- A value that is no token or class raises an error, which only rules that choice out.
      local ran, padded = pcall(try, self:build(function(field)
        return pad(field, field.parts[shortest], values[field])
      end))
      is_ignored = ran and agree(unpadded, padded)
      chosen = (is_ignored or ran and not chosen) and values or chosen
      if is_ignored then
        break
      end
    end
    chosen = chosen or choices[1]
  end
  local joined = self:build(function(field)
    local parts = {}
    for i, part in ipairs(field.parts) do
      parts[i] = pad(field, part, chosen and chosen[field])
    end
    return ops.cat(parts, 1)
  end)
  return joined, shortest ~= nil and not is_ignored
end

--- This is collective.
---@param own any[]
---@return lk.GatheredBatch
return function(own)
  local fields = {}
  local layout = map(own, function(value)
    if not core.is_tensor(value) or value:dim() == 0 then
      return value
    end
    fields[#fields + 1] = gather_field(value)
    return fields[#fields]
  end)
  return setmetatable({ layout = layout, fields = fields }, Batch)
end
