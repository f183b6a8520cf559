--- What a rank tells the prompt about itself and its values. None of it is a collective.
local core = require("lockstep.core")
local lines = require("lockstep.shell.lines")
local ordered_pairs = require("lockstep.pairs")
local registry = require("lockstep.nn.registry")
local render = require("lockstep.shell.render")
local scope = require("lockstep.shell.scope")

local queries = {}

---@class lk.WaitAnswer
---@field call? string
---@field awaited integer[] those who have yet to make it
---@field epoch? integer
---@field calls integer that the rank has started

---@return lk.WaitAnswer
function queries.wait()
  local call, awaited, epoch = core.current_wait()
  return { call = call, awaited = awaited or {}, epoch = epoch, calls = core.collective_count() }
end

function queries.status()
  local device = core.job_device()
  local memory, _, last_call = queries.size_text(core.memory_stats(device).live), core.call_record()
  return { device = device, memory = memory, last_call = last_call, wait = queries.wait() }
end

--- The names that could follow `path`, a list of fields from a variable. No function of the script's is called.
---@param request { path: string[], methods?: boolean }
function queries.complete(request)
  local names, value = {}, request.path[1] and scope.value_of(request.path[1])
  for i = 2, #request.path do
    value = (type(value) == "table" or core.is_tensor(value)) and value[tonumber(request.path[i]) or request.path[i]]
  end
  local sets = { #request.path == 0 and scope.names() or type(value) == "string" and string or value }
  if core.is_tensor(value) then
    sets[1] = core.tensor_methods
    sets[2] = { shape = true, dtype = true, device = true, grad = true, requires_grad = true, is_leaf = true }
  elseif value == package.loaded.lockstep then
    sets[2] = { nn = true, optim = true, dist = true, data = true, autograd = true, console = true }
  end
  for _, set in ipairs(sets) do
    for _ = 1, 20 do -- up the classes
      for name, member in next, type(set) == "table" and set or {} do
        local fits = type(name) == "string" and name:find("^[%a_][%w_]*$") and not name:find("^__")
        names[#names + 1] = fits and (not request.methods or type(member) == "function") and name or nil
      end
      local class = type(set) == "table" and getmetatable(set)
      set = type(class) == "table" and (rawget(class, "class_name") and class or rawget(class, "__index")) or {}
    end
  end
  return { names = names }
end

--- One thing that :diff compares.
---@class lk.Leaf
---@field name string
---@field text string a tensor's type, or any other value
---@field fingerprint string
---@field shape? integer[]
---@field numel? integer
---@field nans? integer

--- The tensors of the latest `leaves`, by name, until the prompt has fetched what it wants of them.
local listed = {}

---@param leaves lk.Leaf[]
---@param name string
---@param value any
---@param open { gradients: table[], [table]: true } what is left for later, and the tables that have been seen
local function add_leaves(leaves, name, value, open)
  if core.is_tensor(value) and not core.is_freed(value) then
    local tensor = value:detach()
    listed[name], leaves[#leaves + 1] = tensor, {
      name = name,
      text = ("%s [%s]"):format(tensor.dtype, table.concat(tensor.shape, ", ")),
      fingerprint = ("%x"):format(core.fingerprint(tensor)),
      shape = tensor.shape,
      numel = tensor:numel(),
      nans = tensor:is_floating_point() and tensor:ne(tensor):sum():item() or 0,
    }
    if value.is_leaf and value.grad then
      open.gradients[#open.gradients + 1] = { name .. ".grad", value.grad }
    end
  elseif registry.is_module(value) then
    for _, entry in ipairs(registry.entries(value)) do
      if entry.kind ~= "module" and not entry.repeated then
        add_leaves(leaves, name .. "." .. entry.name, entry.value, open)
      end
    end
  elseif type(value) == "table" and not open[value] then
    open[value] = true
    local has_state = getmetatable(value) and type(value.state_dict) == "function"
    for key, field in ordered_pairs(has_state and value:state_dict() or value) do
      add_leaves(leaves, name .. (type(key) == "string" and "." .. key or "[" .. render(key) .. "]"), field, open)
    end
  elseif type(value) ~= "table" then
    local text, fingerprint = render(type(value) == "string" and ("%q"):format(value) or value)
    leaves[#leaves + 1] = { name = name, text = text, fingerprint = fingerprint, nans = value ~= value and 1 or nil }
  end
end

--- Values first and gradients after them, since a weight that differs explains a gradient that does.
function queries.leaves(request)
  return lines.evaluate(request, function(value)
    local leaves, open = {}, { gradients = {} }
    listed = {}
    add_leaves(leaves, request.source, value, open)
    for _, gradient in ipairs(open.gradients) do
      add_leaves(leaves, gradient[1], gradient[2], open)
    end
    return { leaves = leaves }
  end)
end

---@param request { name?: string, first: integer, count: integer }
function queries.elements(request)
  if not request.name then
    listed = {}
    return {}
  end
  local flat = listed[request.name]:reshape({ -1 })
  listed[request.name] = flat
  return { values = flat:narrow(1, request.first, request.count):to("float64", "cpu") }
end

---@param bytes integer
---@return string
function queries.size_text(bytes)
  for power, unit in ipairs({ "B", "KiB", "MiB" }) do
    if bytes < 1024 ^ power then
      return (power == 1 and "%.0f %s" or "%.1f %s"):format(bytes / 1024 ^ (power - 1), unit)
    end
  end
  return ("%.1f GiB"):format(bytes / 1024 ^ 3)
end

---@param names string[]
---@return string
local function name_list(names)
  return table.concat(names, ", ", 1, math.min(#names, 8)) .. (#names > 8 and (" and %d more"):format(#names - 8) or "")
end

---@param ddp lk.DDP
---@return string
local function describe_buckets(ddp)
  local parameters, text = {}, {}
  for name, parameter in ddp:named_parameters() do
    parameters[name] = parameter
  end
  local has_map, used = pcall(ddp.used_map, ddp)
  local counts, most = {}, 0
  for index, bucket in ipairs(ddp:buckets()) do
    text[#text + 1] = ("bucket %d, %s"):format(index, queries.size_text(bucket.bytes))
    local states = { reduced = {}, ready = {}, missing = {}, frozen = {} }
    for _, name in ipairs(bucket.names) do
      local parameter, count = parameters[name], has_map and used[name] or 0
      local state = core.is_unreduced(parameter) and "ready" or parameter.grad and "reduced"
        or parameter.requires_grad and "missing" or "frozen"
      table.insert(states[state], name)
      counts[count], most = counts[count] or {}, math.max(most, count)
      table.insert(counts[count], name)
    end
    for _, state in ipairs({ "reduced", "ready", "missing", "frozen" }) do
      text[#text + 1] = #states[state] > 0 and ("  %s: %s"):format(state, name_list(states[state])) or nil
    end
  end
  text[#text + 1] = not has_map and "used map: being summed" or ddp:stats().reductions == 0
    and "used map: nothing has been reduced" or "used map of the last reduction"
  for count = has_map and ddp:stats().reductions > 0 and most or -1, 0, -1 do
    text[#text + 1] = counts[count] and ("  %d rank%s: %s"):format(count, count == 1 and "" or "s",
      name_list(counts[count])) or nil
  end
  return table.concat(text, "\n")
end

function queries.help(request)
  return { text = require("lockstep.shell.help").text(request.source) }
end

function queries.buckets(request)
  return lines.evaluate(request, function(value)
    if not (registry.is_module(value) and value.used_map) then
      error(("%s is not a DDP wrapper"):format(request.source), 0)
    end
    return { text = describe_buckets(value) }
  end)
end

return queries
