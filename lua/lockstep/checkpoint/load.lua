--- This is dist.load_checkpoint. Every rank changes its objects, or none does. Weights are too large to keep a copy of,
--- so everything that can be refused comes first and can be undone. The weights and the optimizers' state are
--- overwritten last.
local check = require("lockstep.check")
local contents = require("lockstep.checkpoint.contents")
local core = require("lockstep.core")
local defer = require("lockstep.defer")
local errors = require("lockstep.errors")
local file = require("lockstep.checkpoint.file")
local generators = require("lockstep.checkpoint.generators")
local groups = require("lockstep.dist.groups")
local in_place = require("lockstep.checkpoint.in_place")
local new_saved = require("lockstep.checkpoint.saved")
local optimizer = require("lockstep.optim.optimizer")
local optimizers = require("lockstep.checkpoint.optimizers")
local ordered_pairs = require("lockstep.pairs")
local plain = require("lockstep.optim.plain")
local plan = require("lockstep.checkpoint.plan")
local random = require("lockstep.random")
local resize = require("lockstep.checkpoint.resize")
local together = require("lockstep.checkpoint.together")
local tree = require("lockstep.checkpoint.tree")

local NAME = "load_checkpoint"

local OPTIONS = {
  missing_ok = check.boolean,
  new_settings = check.kind('true, or a list of keys such as { "optimizer" }', function(value)
    local accepted = type(value) == "boolean" or check.list.accepts(value)
    for _, key in ipairs(accepted and type(value) == "table" and value or {}) do
      accepted = accepted and type(key) == "string"
    end
    return accepted
  end),
  merge = check.kind("a table with a function for each key", function(value)
    local accepted = type(value) == "table"
    for key, merge in next, accepted and value or {} do
      accepted = accepted and type(key) == "string" and check.callable.accepts(merge)
    end
    return accepted
  end),
}

--- Returns the keys that this rank is to get. On another number of ranks, they are those of every saved rank.
---@param request lk.LoadRequest
---@return table<string, true>
local function saved_keys(request)
  local saved, keys, listed = request.saved, {}, {}
  for member, part in ipairs(saved.parts) do
    for key in next, (member == 1 or member == request.rank + 1 or request.is_resized) and part.values or {} do
      keys[key] = true
    end
  end
  for key in ordered_pairs(keys) do
    listed[#listed + 1] = ("'%s'"):format(key)
  end
  for key, value in ordered_pairs(request.given) do
    if not keys[key] and (tree.is_object(value) or in_place.holds_tensor(value)) then
      errors.raise(NAME, "%s has no '%s'; it has %s", saved.path, key,
        #listed > 0 and table.concat(listed, ", ") or "nothing")
    elseif tree.is_object(value) then
      check.argument(NAME, ("the load_state_dict of '%s'"):format(key), value.load_state_dict, check.func)
    end
  end
  return keys
end

--- Sets `request.values`. Only what a merge or an object's own code is to read comes into memory.
---@param request lk.LoadRequest
---@param merge table<string, function>
---@return table<string, any[]> merged for each key that is to be merged instead, every saved rank's value
local function read_values(request, merge)
  local saved, keys, merged = request.saved, {}, {}
  together.run(NAME, "checking the keys", function()
    keys = saved_keys(request)
    if request.is_resized then
      resize.check(saved, keys, merge)
    end
    for key in next, keys do
      merged[key] = request.is_resized and merge[key] and {} or nil
      for rank = request.rank, merged[key] and #saved.parts - 1 or request.rank do
        saved:want_strings(key, rank)
      end
    end
  end)
  saved:prepare_transfer()()

  together.run(NAME, "listing the tensors", function()
    for key in next, keys do
      if merged[key] then
        for member = 1, #saved.parts do
          merged[key][member] = saved:allocate(saved:outline(key, member - 1))
        end
      else
        local value = saved:outline(key, request.rank)
        request.values[key] = plan.loads_itself(request.given[key]) and saved:allocate(value) or value
      end
    end
  end)
  saved:prepare_transfer()()
  return merged
end

--- Returns a function that puts the object back as it is now. Loaders make their own. Any other object's state is
--- copied to the CPU, since a GPU may have no room for it.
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
    object:load_state_dict(tree.rebuild(node, function(leaf)
      return leaf.bytes and tensors[leaf.bytes] or tensors[leaf.tensor]:to(leaf.device)
    end))
  end
end

--- Makes the changes that can be undone, noting how before each.
---@param request lk.LoadRequest
---@param made lk.LoadPlan
---@param undos { key: string, undo: fun() }[]
---@return fun() transfer
local function change_objects(request, made, undos)
  local saved, given = request.saved, request.given
  together.run(NAME, "restoring the objects", function()
    for _, key in ipairs(made.objects) do
      undos[#undos + 1] = { key = key, undo = undoer(key, given[key]) }
      plan.for_key(saved, key, given[key].load_state_dict, given[key], request.values[key])
      if optimizer.is_optimizer(given[key]) then
        optimizers.apply_changes(given[key], made.changes[key])
      end
    end
  end)
  -- New buckets briefly take the room that a new optimizer's state will have.
  together.run(NAME, "laying out the buckets", function()
    for key, wrapper in ordered_pairs(contents.wrappers(given)) do
      local old, layout = wrapper:layout(), saved:entry("layouts", key, request.rank)
      check.argument(NAME, ("the bucket layout of '%s'"):format(key), layout or {}, check.list)
      if layout and not plain.same_setting(old, layout) then
        plan.for_key(saved, key, wrapper.set_layout, wrapper, layout)
        undos[#undos + 1] = { key = key, undo = function() wrapper:set_layout(old) end }
      end
    end
  end)
  together.run(NAME, "restoring the optimizers", function()
    for key, load in ordered_pairs(made.schedules) do
      for _, schedule in ipairs(load.schedules) do
        undos[#undos + 1] = { key = key, undo = undoer(key, schedule) }
      end
    end
    for key, load in ordered_pairs(made.optimizers) do
      undos[#undos + 1] = { key = key, undo = plan.for_key(saved, key, optimizers.commit, load, saved) }
    end
    for key, load in ordered_pairs(made.schedules) do
      plan.for_key(saved, key, optimizers.commit_schedules, load)
    end
  end)
  return saved:prepare_transfer()
end

---@param failure any
---@param undos { key: string, undo: fun() }[]
local function undo_and_raise(failure, undos)
  local message = tostring(failure)
  for i = #undos, 1, -1 do
    local undone, reason = pcall(undos[i].undo)
    message = undone and message or ("%s; and '%s' refused its old state: %s"):format(message, undos[i].key, reason)
  end
  error(message, 0)
end

---@param request lk.LoadRequest
---@param merge table<string, function>
---@return table<string, any>
local function restore(request, merge)
  local saved, merged, made, random_state = request.saved, read_values(request, merge), {}, ""
  together.run(NAME, "checking the objects", function()
    for key, values in ordered_pairs(merged) do
      request.values[key] = merge[key](values)
      if request.values[key] == nil then
        errors.raise(NAME, "the merge of '%s' returned nothing", key)
      end
    end
    made = plan.make(request)
    local own = saved.parts[groups.world():rank() + 1]
    random_state = generators.state_from(own and own.random or generators.for_new_rank(saved.parts[1].random))
  end)

  local undos = {}
  local is_ready, transfer = pcall(change_objects, request, made, undos)
  if not is_ready then
    undo_and_raise(transfer, undos)
  end
  local is_filled, failure = pcall(transfer)
  if not is_filled then
    error(("%s; the weights had begun to change, so load a checkpoint again before using them"):format(failure), 0)
  end
  for _, assignment in ipairs(made.filling.assignments) do
    rawset(assignment.holder, assignment.key, assignment.value)
  end
  random.set_state(random_state)
  return made.results
end

---@class lk.LoadOptions
---@field missing_ok? boolean
---@field new_settings? boolean|string[] the keys whose objects keep the settings that the script now gives them
---@field merge? table<string, fun(values: any[]): any> on another number of ranks, makes a key's value from all ranks'

--- This is dist.load_checkpoint.
---@param path string on the host of rank 0
---@param given? table<string, any> the objects and tensors, under the keys that they were saved with
---@param options? lk.LoadOptions
---@return table<string, any>? state nil if there is no such file, and that is allowed
return function(path, given, options)
  local world, chosen, opened = groups.world(), {}, nil
  local _ <close> = defer(function()
    if opened then
      opened:close()
    end
  end)
  given = given or {}
  local packed = together.run(NAME, "reading the file", function()
    contents.check(NAME, path, given)
    chosen = check.options(NAME, options, OPTIONS)
    if world:rank() > 0 or chosen.missing_ok and core.is_absent(path) then
      return nil
    end
    local found
    opened, found = file.open(path)
    return found
  end)[1]
  if not packed then
    return nil
  end
  local index
  together.run(NAME, "reading the file", function()
    index = file.unpack_index(path, packed)
  end)

  local is_resized, accepted = #index.parts ~= world:size(), {}
  for _, key in ipairs(type(chosen.new_settings) == "table" and chosen.new_settings or {}) do
    accepted[key] = true
  end
  local request = {
    saved = new_saved(path, index, opened),
    given = given,
    rank = is_resized and 0 or world:rank(),
    is_resized = is_resized,
    values = {},
    accepts_new = function(key)
      return chosen.new_settings == true or accepted[key] == true
    end,
  }
  local state = restore(request, chosen.merge or {})
  if is_resized and world:rank() == 0 then
    resize.warn(request.saved)
  end
  return state
end
