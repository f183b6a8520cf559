--- Copies a value into another process of the same user: data, tensors, and functions with the locals that they use.
--- It carries bytecode, so unlike lockstep.dist.serialise it is never for what a peer has sent.
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local find_names = require("lockstep.testing.names")
local optimizer = require("lockstep.optim.optimizer")
local serialise = require("lockstep.dist.serialise")

--- The value becomes a list of nodes, one for each table, function and tensor, so that cycles and sharing survive.
--- A reference is a plain value, or `{ index }` of a node.
---@class lk.Node
---@field kind "named"|"tensor"|"function"|"table"|"class"|"optimizer"|"Function"
---@field [string] any

---@class lk.Packing
---@field nodes lk.Node[]
---@field references table<any, integer[]>
---@field names table<any, string[]>
---@field upvalues table<lightuserdata, integer[]> the node and position at which each was first met

local parcel = {}

local PLAIN = { ["nil"] = true, boolean = true, number = true, string = true }

---@param place string
---@param what string
local function refuse(place, what)
  error({ reason = ("'%s' is %s, which cannot be copied to another process"):format(place, what) }, 0)
end

---@param value any
---@return boolean
local function is_library_function(value)
  local source = type(value) == "function" and debug.getinfo(value, "S").source or ""
  return source == "=[C]" or errors.is_in_library(source)
end

---@type fun(packing: lk.Packing, value: any, place: string): any
local refer

---@param packing lk.Packing
---@param node lk.Node
---@param fn function
---@param place string
local function describe_function(packing, node, fn, place)
  if is_library_function(fn) then
    refuse(place, "a function that Lockstep or C code has made")
  end
  node.kind, node.code, node.upvalues = "function", string.dump(fn), {}
  for position = 1, debug.getinfo(fn, "u").nups do
    local name, value = debug.getupvalue(fn, position)
    local id = debug.upvalueid(fn, position)
    node.upvalues[position] = { shared_with = packing.upvalues[id] }
    if not packing.upvalues[id] then
      packing.upvalues[id] = { packing.references[fn][1], position }
      node.upvalues[position].value = refer(packing, name == "_ENV" and _G or value, name)
    end
  end
end

--- Describes a table as a node. The library makes classes and custom functions again in the other process, so only the
--- fields that their author wrote are copied.
---@param packing lk.Packing
---@param node lk.Node
---@param t table
---@param place string
local function describe_table(packing, node, t, place)
  local metatable, provided = debug.getmetatable(t), {}
  local type_name = tostring(metatable and rawget(metatable, "__name"))
  local algorithm = optimizer.algorithm_of(t)
  if algorithm then
    node.kind, node.super = "optimizer", refer(packing, t.super, place .. ".super")
    node.name, node.defaults, provided = algorithm.name, algorithm.defaults, t.super:extend(algorithm.name)
  elseif type_name == "lockstep.Function" then
    node.kind, provided = "Function", { apply = t.apply }
  elseif rawget(t, "class_name") and rawget(t, "super") then
    local Module = require("lockstep").nn.Module
    node.kind, node.name, node.super = "class", t.class_name, refer(packing, t.super, place .. ".super")
    provided = Module:extend(t.class_name)
    provided.super = nil
  elseif require("lockstep.nn.registry").is_module(t) then
    refuse(place, "a model")
  elseif type_name:find("^lockstep%.") then
    refuse(place, "a " .. type_name)
  else
    node.kind, node.metatable = "table", refer(packing, metatable, "the metatable of " .. place)
  end
  node.entries = {}
  for key, value in next, t do
    if not rawequal(rawget(provided, key), value) then
      local field = type(key) == "string" and ("%s.%s"):format(place, key):gsub("^%.", "")
        or ("%s[%s]"):format(place, key)
      node.entries[#node.entries + 1] = { refer(packing, key, "a key of " .. place), refer(packing, value, field) }
    end
  end
end

function refer(packing, value, place)
  if PLAIN[type(value)] then
    return value
  elseif packing.references[value] then
    return packing.references[value]
  end
  local node = { kind = "named", name = packing.names[value] }
  packing.nodes[#packing.nodes + 1] = node
  packing.references[value] = { #packing.nodes }
  if node.name then
    return packing.references[value]
  elseif core.is_tensor(value) then
    node.kind, node.tensor = "tensor", value:detach():to("cpu")
    node.requires_grad = value.is_leaf and value.requires_grad
  elseif type(value) == "function" then
    describe_function(packing, node, value, place)
  elseif type(value) == "table" then
    describe_table(packing, node, value, place)
  else
    refuse(place, type(value) == "thread" and "a coroutine" or "a userdata")
  end
  return packing.references[value]
end

--- Returns the parcel's bytes, or nil and the reason why the value cannot be copied.
---@param value any
---@param place string what a message calls the value
---@return string?, string?
function parcel.pack(value, place)
  local packing = { nodes = {}, references = {}, names = find_names(), upvalues = {} }
  local ok, result = pcall(refer, packing, value, place)
  if not ok then
    return nil, type(result) == "table" and result.reason or tostring(result)
  end
  return serialise.encode({ nodes = packing.nodes, root = result })
end

--- Each of these makes the value of one kind of node. Its entries or upvalues are filled in later.
---@type table<string, fun(node: lk.Node, resolve: function): any>
local MAKERS = {
  named = function(node)
    local value = require(node.name[1])
    for index = 2, #node.name do
      value = value[node.name[index]]
    end
    return value
  end,
  tensor = function(node)
    node.tensor.requires_grad = node.requires_grad
    return node.tensor
  end,
  ["function"] = function(node)
    return assert(load(node.code, "a copied function", "b"))
  end,
  table = function()
    return {}
  end,
  class = function(node, resolve)
    return resolve(node.super):extend(node.name)
  end,
  optimizer = function(node, resolve)
    return resolve(node.super):extend(node.name, node.defaults)
  end,
  Function = function()
    return require("lockstep").autograd.Function({ forward = error, backward = error })
  end,
}

---@param bytes string
---@return any
function parcel.unpack(bytes)
  local packed, values = serialise.decode(bytes), {}
  local function resolve(reference)
    if type(reference) ~= "table" then
      return reference
    end
    local index = reference[1]
    values[index] = values[index] or MAKERS[packed.nodes[index].kind](packed.nodes[index], resolve)
    return values[index]
  end
  for index, node in ipairs(packed.nodes) do
    local value = resolve({ index })
    for _, entry in ipairs(node.entries or {}) do
      rawset(value, resolve(entry[1]), resolve(entry[2]))
    end
    for position, upvalue in ipairs(node.upvalues or {}) do
      if upvalue.shared_with then
        debug.upvaluejoin(value, position, resolve(upvalue.shared_with), upvalue.shared_with[2])
      else
        debug.setupvalue(value, position, resolve(upvalue.value))
      end
    end
    if node.metatable then
      debug.setmetatable(value, resolve(node.metatable))
    end
  end
  return resolve(packed.root)
end

return parcel
