--- Decides how each value of a checkpoint reaches the script, and checks all that can be checked beforehand.
local check = require("lockstep.check")
local errors = require("lockstep.errors")
local in_place = require("lockstep.checkpoint.in_place")
local optimizer = require("lockstep.optim.optimizer")
local optimizers = require("lockstep.checkpoint.optimizers")
local ordered_pairs = require("lockstep.pairs")
local schedule = require("lockstep.optim.schedule")
local settings = require("lockstep.checkpoint.settings")
local together = require("lockstep.checkpoint.together")
local tree = require("lockstep.checkpoint.tree")

local plan = {}

local NAME = "load_checkpoint"
local MOST_CHANGES_SHOWN = 4

---@class lk.LoadRequest
---@field saved lk.SavedCheckpoint
---@field given table<string, any>
---@field rank integer the saved rank whose values this one takes
---@field is_resized boolean the file was saved by another number of ranks
---@field values table<string, any> for each saved key, with outlines for the tensors that are still in the file
---@field accepts_new fun(key: string): boolean whether the script's settings win

---@class lk.LoadPlan
---@field results table<string, any> what the script gets back
---@field objects string[] the keys of those that load their own state
---@field optimizers table<string, lk.OptimizerLoad>
---@field schedules table<string, lk.ScheduleLoad> under the key of an optimizer's first schedule
---@field filling lk.Filling
---@field changes table<string, lk.ChangedSetting[]> the new settings that the script has accepted

--- Calls a function, and blames the key for its failure.
---@param saved lk.SavedCheckpoint
---@param key string
---@param fn function
---@return any
function plan.for_key(saved, key, fn, ...)
  local fits, result = pcall(fn, ...)
  if not fits then
    errors.raise(NAME, "'%s' does not fit %s: %s", key, saved.path, together.reason(result))
  end
  return result
end

--- Returns whether the object must be given its state whole, with the tensors in memory.
---@param value any
---@return boolean
function plan.loads_itself(value)
  return tree.is_object(value) and not in_place.is_plain_module(value) and not optimizer.is_plain(value)
    and not schedule.kind.accepts(value)
end

--- A layer may keep its rank under any name. On another number of ranks, what differed between them says nothing.
---@param request lk.LoadRequest
---@param key string
---@param order? integer[]
---@return lk.ChangedSetting[]
local function changed_settings(request, key, order)
  local saved, now = request.saved, settings.of(request.given[key])
  for member = 2, request.is_resized and #saved.parts or 0 do
    now = saved.parts[member].settings[key] == nil and now or nil
  end
  return now and settings.compare(key, saved:entry("settings", key, request.rank), now, order) or {}
end

---@param request lk.LoadRequest
---@param changes table<string, lk.ChangedSetting[]>
local function refuse_changes(request, changes)
  local texts, keys = {}, {}
  for key, list in ordered_pairs(changes) do
    if #list > 0 and not request.accepts_new(key) then
      keys[#keys + 1] = ("%q"):format(key)
      for _, change in ipairs(list) do
        texts[#texts + 1] = change.text
      end
    end
  end
  if #texts > 0 then
    local hidden = math.max(#texts - MOST_CHANGES_SHOWN, 0)
    errors.raise(NAME, "%s was saved with other settings: %s%s. Use the saved ones or, to go on with the new ones, "
      .. "give { new_settings = { %s } }", request.saved.path, table.concat(texts, "; ", 1, #texts - hidden),
      hidden > 0 and ("; and %d more"):format(hidden) or "", table.concat(keys, ", "))
  end
end

---@param request lk.LoadRequest
---@param made lk.LoadPlan
---@param changes table<string, lk.ChangedSetting[]>
local function add_schedules(request, made, changes)
  local loads, by_optimizer = {}, {}
  for _, load in next, made.optimizers do
    loads[load.optimizer] = load
  end
  for key, object in ordered_pairs(request.given) do
    if schedule.kind.accepts(object) then
      local load, state = loads[object.optimizer], request.values[key]
      if not by_optimizer[object.optimizer] then
        made.schedules[key] = { schedules = {}, states = {}, order = load and load.match.groups }
        by_optimizer[object.optimizer] = made.schedules[key]
      end
      local group = by_optimizer[object.optimizer]
      if not group.states[object] then
        table.insert(group.schedules, object)
      end
      group.states[object], changes[key] = state, {}
      for _, change in ipairs(changed_settings(request, key, load and load.match.groups)) do
        group.is_recomputed = true
        if not (load and change.name == "lr") then -- the optimizer answers for that
          table.insert(changes[key], change)
        end
      end
    end
  end
end

---@param load lk.ScheduleLoad
local function check_schedules(load)
  for _, object in ipairs(load.schedules) do
    local state = check.argument("load_state_dict", "the state", load.states[object], check.table)
    if load.is_recomputed then
      check.argument("load_state_dict", "last_epoch", state.last_epoch, check.count)
    else
      schedule.check_state(object, state)
      if load.order then
        schedule.reorder(state, load.order)
      end
    end
  end
end

---@param request lk.LoadRequest
---@return lk.LoadPlan
function plan.make(request)
  local saved, given, changes = request.saved, request.given, {}
  local made = { results = {}, objects = {}, optimizers = {}, schedules = {} }
  made.filling = { saved = saved, assignments = {}, filled = {} }
  for key, value in ordered_pairs(request.values) do
    local own = given[key]
    if tree.is_object(own) then
      made.results[key] = own
    elseif in_place.holds_tensor(own) or type(own) == "table" and in_place.holds_tensor(value) then
      made.results[key] = plan.for_key(saved, key, in_place.entry, made.filling, given, key, value, key)
    else
      made.results[key] = saved:allocate(value)
    end

    if plan.loads_itself(own) then
      made.objects[#made.objects + 1] = key
    elseif in_place.is_plain_module(own) then
      plan.for_key(saved, key, in_place.module, saved, own, value)
    elseif optimizer.is_optimizer(own) then
      local names = saved:entry("names", key, request.rank)
      made.optimizers[key] = plan.for_key(saved, key, optimizers.match, own, value, names, given)
    end
    if not schedule.kind.accepts(own) then
      changes[key] = changed_settings(request, key, made.optimizers[key] and made.optimizers[key].match.groups)
    end
  end
  add_schedules(request, made, changes)
  refuse_changes(request, changes)

  made.changes = changes
  for key, load in ordered_pairs(made.optimizers) do
    if request.accepts_new(key) then
      optimizers.take_new_settings(load, changes[key])
    end
    plan.for_key(saved, key, optimizers.prepare, load, saved)
  end
  for key, load in ordered_pairs(made.schedules) do
    plan.for_key(saved, key, check_schedules, load)
  end
  return made
end

return plan
