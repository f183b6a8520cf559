--- dist.save_checkpoint. Rank 0 writes its own state, and whatever the other ranks have that differs from it.
local check = require("lockstep.check")
local collectives = require("lockstep.dist.collectives")
local contents = require("lockstep.checkpoint.contents")
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local file = require("lockstep.checkpoint.file")
local generators = require("lockstep.checkpoint.generators")
local groups = require("lockstep.dist.groups")
local json = require("lockstep.json")
local ops = require("lockstep.ops")
local ordered_pairs = require("lockstep.pairs")
local registry = require("lockstep.nn.registry")
local together = require("lockstep.checkpoint.together")
local tree = require("lockstep.checkpoint.tree")

local NAME = "save_checkpoint"

--- Gradients are not saved, so what an open no_sync window has accumulated would be lost.
---@param key string
---@param object table
local function check_reduced(key, object)
  local function check_parameter(name, parameter)
    if core.is_unreduced(parameter) then
      errors.raise(NAME, "parameter %s of '%s' has an unreduced gradient, which a checkpoint would lose; save after "
        .. "the optimizer's step, or discard it with zero_grad", name, key)
    end
  end
  if registry.is_module(object) then
    for name, parameter in object:named_parameters() do
      check_parameter(name, parameter)
    end
  end
  for _, group in ipairs(rawget(object, "param_groups") or {}) do
    for i, parameter in ipairs(group.params) do
      check_parameter(i, parameter)
    end
  end
end

---@param given table<string, any>
---@param tensors table<string, lk.Tensor>
---@return lk.CheckpointPart
local function capture(given, tensors)
  local part = { values = {}, layouts = {}, random = generators.capture() }
  for key, value in ordered_pairs(given) do
    if tree.is_object(value) then
      check_reduced(key, value)
      value = value:state_dict()
      if value == nil then
        errors.raise(NAME, "the state_dict of '%s' returned nothing", key)
      end
    end
    part.values[key] = tree.flatten(value, key, tensors)
  end
  for key, wrapper in next, contents.wrappers(given) do
    part.layouts[key] = wrapper:layout()
  end
  return part
end

--- Short texts that are equal on two ranks when what they stand for is. Each rank has a GPU of its own, and that is
--- no difference.
---@param part lk.CheckpointPart
---@param tensors table<string, lk.Tensor>
---@return table<"values"|"layouts"|"tensors", table<string, string>>
local function fingerprints(part, tensors)
  local prints = { values = {}, layouts = {}, tensors = {} }
  for _, field in ipairs({ "values", "layouts" }) do
    for key, node in next, part[field] do
      local text = json.encode(node):gsub('{"device":"cuda:%d+"', "{cuda")
      prints[field][key] = core.digest(core.from_bytes(text, { #text }, "uint8"))
    end
  end
  for name, tensor in next, tensors do
    prints.tensors[name] = tensor.dtype .. table.concat(tensor.shape, ",") .. core.digest(tensor)
  end
  return prints
end

---@param entries table<string, any>
---@param own table<string, string>
---@param first table<string, string>
local function drop_shared(entries, own, first)
  for key, fingerprint in next, own do
    if fingerprint == first[key] then
      entries[key] = nil
    end
  end
end

--- Rank 0 adds the other ranks' tensors to its own. It has room for all before any is sent.
---@param reports { tensors: table<string, table> }[] for each rank
---@param tensors table<string, lk.Tensor>
local function gather_tensors(reports, tensors)
  local rank = groups.world():rank()
  together.run(NAME, "making room", function()
    for sender = 1, rank == 0 and #reports - 1 or 0 do
      for name, about in next, reports[sender + 1].tensors do
        tensors[file.name_for_rank(name, sender)] = ops.empty(about.shape, { dtype = about.dtype })
      end
    end
  end)
  for sender = 1, #reports - 1 do
    for name in ordered_pairs(reports[sender + 1].tensors) do
      if rank == 0 then
        collectives.recv(tensors[file.name_for_rank(name, sender)], sender)
      elseif rank == sender then
        collectives.send(tensors[name], 0)
      end
    end
  end
end

--- Every rank calls this. It replaces the file all at once, or fails on every rank and leaves the old one.
---@param path string on the host of rank 0
---@param given table<string, any> plain data, tensors, and objects with a state_dict
---@param options? table there are none
return function(path, given, options)
  local world, tensors, part, own = groups.world(), {}, {}, {}
  local is_first = world:rank() == 0
  local first = together.run(NAME, "collecting the state", function()
    contents.check(NAME, path, given)
    check.options(NAME, options, {})
    part = capture(given, tensors)
    own = world:size() > 1 and fingerprints(part, tensors) or own
    return is_first and own or nil
  end)[1]

  local reports = together.run(NAME, "comparing the ranks", function()
    if is_first then
      return {}
    end
    drop_shared(part.values, own.values, first.values)
    drop_shared(part.layouts, own.layouts, first.layouts)
    drop_shared(tensors, own.tensors, first.tensors)
    local report = { part = part, tensors = {} }
    for name, tensor in next, tensors do
      tensors[name], report.tensors[name] = tensor:to("cpu"), { shape = tensor.shape, dtype = tensor.dtype }
    end
    return report
  end)
  gather_tensors(reports, tensors)

  together.run(NAME, "writing the file", function()
    if is_first then
      local parts = { part }
      for member = 2, #reports do
        parts[member] = reports[member].part
      end
      file.write(path, parts, tensors)
    end
  end)
end
