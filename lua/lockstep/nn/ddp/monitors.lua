--- The Lua side of a monitor (core/ddp/monitor.h), which knows the name of what each slot holds. A monitor outlives its
--- wrapper, to be compared at exit, so it must not keep any tensor alive.
local core = require("lockstep.core")
local exit_checks = require("lockstep.exit_checks")
local registry = require("lockstep.nn.registry")

local limits = core.monitor_limits

--- This many slots are kept for buffers that are registered after wrapping. Any more buffers share slots.
local SPARE_BUFFER_SLOTS = 2

--- Only this many of the latest monitors are compared at exit.
local MOST_KEPT = 64

---@class lk.Monitor
---@field native lk.NativeMonitor
---@field key string the same on all ranks
---@field group lk.Group
---@field size integer of the group
---@field wrapper { state: lk.DDPState? }? nil for a model that a Loader feeds and nothing wraps
---@field compares_parameters boolean
---@field first_buffer integer the first slot of each kind
---@field first_hint integer
---@field first_parameter integer
---@field slots integer
---@field names table<integer, string[]> by slot
---@field parameters table<string, lk.Tensor> the wrapper's, by name, for as long as they live
---@field stepped_by table<integer, lk.SteppedGroup> by slot
---@field fact_values table<integer, string> by slot, as last given
local Monitor = {}
Monitor.__index = Monitor

local monitors = {}

---@type lk.Monitor[] those of several ranks, oldest first
monitors.kept = {}

---@type table<integer, lk.Monitor> by the id that core knows
monitors.by_id = setmetatable({}, { __mode = "v" })

--- This says where each parameter is compared. A loose one has a key, which stands for its name, shape and place.
---@type table<lk.Tensor, { monitor: lk.Monitor, slot: integer, name: string, key: string? }>
monitors.places = setmetatable({}, { __mode = "k" })

--- These parameters are meant to differ between ranks.
---@type table<lk.Tensor, true>
monitors.per_rank = setmetatable({}, { __mode = "k" })

--- This rises whenever a model is wrapped.
monitors.revision = 0

--- These are the number of reductions so far, and the monitor of the latest.
monitors.reductions, monitors.last_reduced = 0, nil

---@type table<string, integer> for each set of ranks, how many wrappers it has had
local wrapper_counts = {}

---@type table<string, lk.Monitor> by set of ranks
local unwrapped = {}

---@param monitor lk.Monitor
function monitors.note_reduction(monitor)
  monitors.reductions, monitors.last_reduced = monitors.reductions + 1, monitor
end

---@param slot integer
---@param name string
---@package
function Monitor:add_name(slot, name)
  local names = self.names[slot] or {}
  self.names[slot] = names
  for _, known in ipairs(names) do
    if known == name then
      return
    end
  end
  names[#names + 1] = name
end

---@param place integer among the buffers, from 1
---@param name string
---@param buffer lk.Tensor
---@param is_strict boolean
---@param has_extra_updates boolean? it is compared only if all ranks or none say so
function Monitor:add_buffer(place, name, buffer, is_strict, has_extra_updates)
  local slot = self.first_buffer + (place - 1) % (self.first_hint - self.first_buffer)
  self:add_name(slot, name)
  self.native:add_buffer(buffer, slot, has_extra_updates and name .. " again" or name, is_strict)
end

--- Begins to compare a parameter that no wrapper has.
---@param parameter lk.Tensor
---@param name string
---@param place integer among the loose parameters of its optimizer
---@param spread integer the same for all of those, so that they take different slots
function Monitor:adopt(parameter, name, place, spread)
  local slot = limits.facts + (place + spread) % limits.loose
  -- Ranks that each step a share of a model hold different parameters, which only their names may tell apart.
  local key = ("%d %s %s [%s]"):format(place, registry.name_of(parameter) or "", parameter.dtype,
    table.concat(parameter.shape, ", "))
  self:add_name(slot, name)
  self.native:adopt(parameter, slot, key)
  monitors.places[parameter] = { monitor = self, slot = slot, name = name, key = key }
end

---@param parameter lk.Tensor
function monitors.exempt(parameter)
  local place = monitors.places[parameter]
  monitors.per_rank[parameter] = true
  if place then
    place.monitor.native:exempt(parameter)
  end
end

exit_checks[#exit_checks + 1] = function()
  if monitors.kept[1] then
    require("lockstep.nn.ddp.at_exit")()
  end
end

---@param fields table
---@param entries lk.Entry[]
---@param device string
---@param buffer_slots integer
---@param refuses_nonfinite boolean
---@return lk.Monitor
local function new(fields, entries, device, buffer_slots, refuses_nonfinite)
  local self, tensors = setmetatable(fields, Monitor), {}
  self.size, self.names, self.stepped_by, self.fact_values = self.group:size(), {}, {}, {}
  self.parameters = setmetatable({}, { __mode = "v" })
  self.first_buffer = limits.facts + limits.loose
  self.first_hint = self.first_buffer + buffer_slots
  self.first_parameter = self.first_hint + limits.hints
  self.slots = self.first_parameter + #entries
  for i, entry in ipairs(entries) do
    tensors[i] = entry.value
  end
  local native, id = core.monitor(tensors, self.group, device, buffer_slots, self.compares_parameters,
    refuses_nonfinite, function(together, is_late)
      return require("lockstep.nn.ddp.findings")(self, together, is_late)
    end)
  self.native, monitors.by_id[id] = native, self
  for i, entry in ipairs(entries) do
    local slot = self.first_parameter + i - 1
    self.names[slot], self.parameters[entry.name] = { entry.name }, entry.value
    monitors.places[entry.value] = { monitor = self, slot = slot, name = entry.name }
    if monitors.per_rank[entry.value] then
      native:exempt(entry.value)
    end
  end
  if self.size > 1 then
    table.insert(monitors.kept, self)
    if #monitors.kept > MOST_KEPT then
      table.remove(monitors.kept, 1)
    end
  end
  return self
end

--- Makes the monitor of a wrapper whose ranks have just been made equal.
---@param state lk.DDPState
---@return lk.Monitor
function monitors.of_wrapper(state)
  local ranks = table.concat(state.group:ranks(), ",")
  wrapper_counts[ranks] = (wrapper_counts[ranks] or 0) + 1
  monitors.revision = monitors.revision + 1
  local fields = {
    key = ("%d of %s"):format(wrapper_counts[ranks], ranks),
    group = state.group,
    wrapper = setmetatable({ state = state }, { __mode = "v" }),
    compares_parameters = not state.options.allow_unsynced_step,
  }
  local buffer_slots = state.buffers and #state.buffers.buffers + SPARE_BUFFER_SLOTS or 0
  return new(fields, state.model.parameters, state.model.trainable[1].device, buffer_slots,
    state.options.check_finite ~= false)
end

--- Returns the monitor for unwrapped parameters that train on data which a Loader shares among the group. No reduction
--- carries its digests, so they are compared only at a save and at exit.
---@param group lk.Group
---@param device string
---@return lk.Monitor
function monitors.of_unwrapped(group, device)
  local ranks = table.concat(group:ranks(), ",")
  unwrapped[ranks] = unwrapped[ranks]
    or new({ key = "none of " .. ranks, group = group, compares_parameters = true }, {}, device, 0, false)
  return unwrapped[ranks]
end

return monitors
