--- dist.load_checkpoint. Rank 0 reads the file and hands it out. Then every rank changes its objects, or none does.
local check = require("lockstep.check")
local collectives = require("lockstep.dist.collectives")
local contents = require("lockstep.checkpoint.contents")
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local file = require("lockstep.checkpoint.file")
local generators = require("lockstep.checkpoint.generators")
local groups = require("lockstep.dist.groups")
local ops = require("lockstep.ops")
local ordered_pairs = require("lockstep.pairs")
local random = require("lockstep.random")
local together = require("lockstep.checkpoint.together")
local tree = require("lockstep.checkpoint.tree")

local NAME = "load_checkpoint"

--- What every rank learns of the file.
---@alias lk.CheckpointIndex { parts: lk.CheckpointPart[], tensors: table<string, { shape: integer[], dtype: string }> }

--- This rank's tensors. On another number of ranks, those are rank 0's.
---@param index lk.CheckpointIndex
---@param stored table<string, lk.Tensor> the file's on rank 0, and otherwise empty
---@return table<string, lk.Tensor>
local function distribute(index, stored)
  local world, tensors = groups.world(), {}
  local rank, same_size = world:rank(), #index.parts == world:size()
  together.run(NAME, "making room", function()
    for stored_name, about in next, rank > 0 and index.tensors or {} do
      if (select(2, file.split_name(stored_name)) or rank) == rank then
        stored[stored_name] = ops.empty(about.shape, { dtype = about.dtype })
      end
    end
  end)
  for stored_name in ordered_pairs(index.tensors) do -- "name@1" comes after "name", and so replaces it
    local name, owner = file.split_name(stored_name)
    if not owner then
      tensors[name] = collectives.broadcast(stored[name], { src = 0 })
    elseif same_size and rank == owner then
      tensors[name] = collectives.recv(stored[stored_name], 0)
    elseif same_size and rank == 0 then
      collectives.send(stored[stored_name], owner)
    end
  end
  return tensors
end

--- This rank's part, completed from rank 0's.
---@param parts lk.CheckpointPart[]
---@return lk.CheckpointPart
local function own_part(parts)
  local world, first = groups.world(), parts[1]
  local saved = parts[world:rank() + 1]
  local part = { values = {}, layouts = {}, random = saved and saved.random or generators.for_new_rank(first.random) }
  for _, source in ipairs({ first, #parts == world:size() and saved or nil }) do
    for _, field in ipairs({ "values", "layouts" }) do
      for key, entry in next, source[field] do
        part[field][key] = entry
      end
    end
  end
  return part
end

--- A function that puts the object back as it is now. Optimizers and loaders make their own. For any other the state
--- is copied, to the CPU, since a GPU may have no room for it.
---@param key string
---@param object table
---@return fun()
local function undoer(key, object)
  local metatable = debug.getmetatable(object)
  if metatable and rawget(metatable, "__undoer") then
    return metatable.__undoer(object)
  end
  local tensors = {}
  local node = tree.flatten(object:state_dict() or {}, key, tensors)
  for name, tensor in next, tensors do
    tensors[name] = tensor.device == "cpu" and tensor:clone() or tensor:to("cpu")
  end
  return function()
    object:load_state_dict(tree.rebuild(node, tensors, tostring))
  end
end

--- The objects to be filled, in order, with the means to put each back.
---@param path string
---@param given table<string, any>
---@param part lk.CheckpointPart
---@return { key: string, undo: fun() }[]
local function list_targets(path, given, part)
  local targets = {}
  for key, value in ordered_pairs(given) do
    if tree.is_object(value) then
      if part.values[key] == nil then
        local keys = {}
        for saved_key in ordered_pairs(part.values) do
          keys[#keys + 1] = ("'%s'"):format(saved_key)
        end
        errors.raise(NAME, "%s has no '%s'; it has %s", path, key, #keys > 0 and table.concat(keys, ", ") or "nothing")
      end
      check.argument(NAME, ("the load_state_dict of '%s'"):format(key), value.load_state_dict, check.func)
      targets[#targets + 1] = { key = key, undo = undoer(key, value) }
    end
  end
  return targets
end

--- Returns what the file holds for each key, or the object that has taken it.
---@param path string
---@param given table<string, any>
---@param part lk.CheckpointPart
---@param tensors table<string, lk.Tensor>
---@return table<string, any>
local function restore(path, given, part, tensors)
  local state, targets, random_state = {}, {}, ""
  together.run(NAME, "checking the objects", function()
    targets, random_state = list_targets(path, given, part), generators.state_from(part.random)
    for key, node in next, part.values do
      state[key] = tree.is_object(given[key]) and given[key] or tree.rebuild(node, tensors)
    end
    for key, layout in next, part.layouts do
      check.argument(NAME, ("the bucket layout of '%s'"):format(key), layout, check.list)
    end
  end)

  local touched = 0
  local restored, failure = pcall(together.run, NAME, "restoring the objects", function()
    for i, target in ipairs(targets) do
      local object = given[target.key]
      touched = i
      local fits, failure = pcall(object.load_state_dict, object, tree.rebuild(part.values[target.key], tensors))
      if not fits then
        errors.raise(NAME, "'%s' does not fit %s: %s", target.key, path, together.reason(failure))
      end
    end
  end)
  if not restored then
    local message = tostring(failure)
    for i = touched, 1, -1 do
      local undone, reason = pcall(targets[i].undo)
      message = undone and message or ("%s; and '%s' refused its old state: %s"):format(message, targets[i].key, reason)
    end
    error(message, 0)
  end

  for key, wrapper in ordered_pairs(contents.wrappers(given)) do
    wrapper:set_layout(part.layouts[key] or {})
  end
  random.set_state(random_state)
  return state
end

---@param path string
---@param index lk.CheckpointIndex
local function warn_of_other_size(path, index)
  local differing, keys = {}, {}
  for member = 2, #index.parts do
    for key in next, index.parts[member].values do
      differing[key] = true
    end
  end
  for stored_name in next, index.tensors do
    local name, owner = file.split_name(stored_name)
    differing[name] = owner and true or differing[name]
  end
  for key in ordered_pairs(differing) do
    keys[#keys + 1] = key
  end
  local shown = table.concat(keys, ", ", 1, math.min(#keys, 4)) .. (#keys > 4 and " and more" or "")
  errors.warn("%s was saved by %d rank%s and is loaded on %d, so the run is not exact: random draws such as dropout "
    .. "fall on other samples, sums over ranks round differently, and a batch_size for each rank gives other batches%s",
    path, #index.parts, #index.parts > 1 and "s" or "", groups.world():size(),
    #keys > 0 and ("; all ranks now have rank 0's %s, which differed between them"):format(shown) or "")
end

--- Every rank calls this. It fills the objects, restores the random state, and returns the rest of what was saved.
--- On an error, nothing has changed on any rank.
---@param path string on the host of rank 0
---@param given? table<string, any> the objects, under the keys that they were saved with
---@param options? { missing_ok?: boolean }
---@return table<string, any>? state nil if there is no such file, and that is allowed
return function(path, given, options)
  local world, stored = groups.world(), {}
  given = given or {}
  local index = together.run(NAME, "reading the file", function()
    contents.check(NAME, path, given)
    local missing_ok = check.options(NAME, options, { missing_ok = check.boolean }).missing_ok
    if world:rank() > 0 or missing_ok and core.is_absent(path) then
      return nil
    end
    local found = { tensors = {} }
    found.parts, stored = file.read(path)
    for name, tensor in next, stored do
      found.tensors[name] = { shape = tensor.shape, dtype = tensor.dtype }
    end
    return found
  end)[1]
  if not index then
    return nil
  end
  local state = restore(path, given, own_part(index.parts), distribute(index, stored))
  if #index.parts ~= world:size() and world:rank() == 0 then
    warn_of_other_size(path, index)
  end
  return state
end
