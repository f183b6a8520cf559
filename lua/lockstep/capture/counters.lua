--- A counter is an outer number that a function uses for nothing but its own update, as in `calls = calls + 1`. Its
--- value cannot matter to the graph, so it needs no guard. This module finds the counters of one watched call.
---
--- To see each read of a number, a probe hides it behind a sentinel while Lua code runs under the hook. The hook meets
--- the sentinel in a slot before the next instruction does, and puts the number there. lockstep.capture.update then
--- follows that slot. The number is back in its place whenever C code, a prompt or a finalizer runs.
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local registry = require("lockstep.nn.registry")
local update = require("lockstep.capture.update")

local counters = {}

--- Each probe costs time at every call and return, so only this many fields get one before they are seen to change.
local MOST_GUESSES = 64

--- These C functions read no field of a table that they are given.
local BLIND = {}
for _, fn in ipairs({ assert, core.is_tensor, getmetatable, debug.getmetatable, pairs, pcall, rawequal, rawlen, select,
  setmetatable, tostring, type, xpcall }) do
  BLIND[fn] = true
end

--- These read no field that has a name.
local FOR_LISTS = { [ipairs] = true, [ipairs({})] = true }
for _, fn in next, table do
  FOR_LISTS[fn] = true
end

--- To list a module's parameters, the registry reads every field, but learns of a number only that it is one.
local REGISTRY_SOURCE = debug.getinfo(registry.entries, "S").source

--- What a captured function's calls have shown of its numbers, by holder and then by key. A number that has once been
--- used stays so, even in calls that take another branch.
---@alias lk.NumberHistory table<any, table<any, lk.NumberRecord>>

---@class lk.NumberRecord
---@field changes boolean?
---@field is_used boolean?

---@class lk.Probe which is also its own sentinel
---@field holder table|lightuserdata a table, or the id of an upvalue
---@field key any
---@field kind "upvalue"|"field"|"global"
---@field record lk.NumberRecord
---@field is_guess boolean whether no earlier call has changed the number
---@field value number
---@field get fun(): any
---@field set fun(value: any)
---@field is_hidden boolean?
---@field is_met boolean? whether the hook has met a global's sentinel that is on its way to the script
---@field update lk.Update? the one that is under way
---@field has_counted boolean?

---@class lk.Counters
---@field sentinels table<lk.Probe, true>
---@field holders table<table, table<any, lk.Probe>> the tables that have probes on their fields
---@field package history lk.NumberHistory
---@field package active table<lk.Probe, true> those whose numbers may still be counters
---@field package updating table<lk.Probe, true>
---@field package globals table<any, lk.Probe|false> by name
---@field package exposed table<table, true> the tables whose fields may be read unseen, or must stay true
---@field package guarded table<table, true> the tables that are guarded as a whole
---@field package guesses integer
---@field package watches_library boolean
---@field package collect_at number? kilobytes; this is set once the collector has been stopped
local Counters = {}
Counters.__index = Counters

---@param history lk.NumberHistory
---@param holder any
---@param key any
---@return lk.NumberRecord
local function record_of(history, holder, key)
  history[holder] = history[holder] or setmetatable({}, { __mode = "k" })
  history[holder][key] = history[holder][key] or {}
  return history[holder][key]
end

---@param probe lk.Probe
local function uncover(probe)
  if probe.is_hidden and rawequal(probe.get(), probe) then
    probe.set(probe.value)
  end
  probe.is_hidden = false
end

--- The number is no counter.
---@param probe lk.Probe
---@package
function Counters:reject(probe)
  uncover(probe)
  probe.record.is_used, probe.update, self.active[probe], self.updating[probe] = true, nil, nil, nil
end

--- Looks for an assignment since the last look. Only the one that ends an update leaves the number a counter.
---@param probe lk.Probe
---@package
function Counters:notice_assignment(probe)
  local value = probe.get()
  if core.same_value(value, probe.is_hidden and probe or probe.value) then
    return
  elseif probe.update and probe.update:accept(value) then
    probe.value, probe.is_hidden = value, false
  else
    self:reject(probe)
  end
end

---@param probe lk.Probe
---@package
function Counters:cover(probe)
  self:notice_assignment(probe)
  if self.active[probe] and probe.kind ~= "global" then
    if collectgarbage("isrunning") then -- a finalizer runs with no hook, so it would get the sentinel
      collectgarbage("stop")
      self.collect_at = 2 * collectgarbage("count")
    end
    probe.is_hidden = true
    probe.set(probe)
  end
end

--- Lua code is about to run. The library's can reach only fields, and most of those are its own settings.
---@param is_in_script boolean
function Counters:hide(is_in_script)
  for probe in next, self.active do
    if is_in_script or probe.kind == "field" and not probe.is_guess then
      self:cover(probe)
    end
  end
end

function Counters:show()
  for probe in next, self.active do
    if probe.is_hidden then
      self:notice_assignment(probe)
      uncover(probe)
    end
  end
  if self.collect_at and collectgarbage("count") > self.collect_at then
    collectgarbage()
    self.collect_at = 2 * collectgarbage("count")
  end
end

---@param probe table the fields of an lk.Probe that say where the number is
---@return lk.Probe?
---@package
function Counters:add(probe)
  probe.record, probe.value = record_of(self.history, probe.holder, probe.key), probe.get()
  if probe.record.is_used or type(probe.value) ~= "number" then
    return nil
  end
  probe.is_guess = not probe.record.changes
  self.active[probe], self.sentinels[probe] = true, true
  return probe
end

--- The function has been called, and has not yet begun.
---@param variable lk.Variable one of its upvalues
function Counters:add_upvalue(variable)
  if type(variable.value) == "number" then
    self:add({ kind = "upvalue", holder = variable.holder, key = variable.key, get = variable.get, set = variable.set })
  end
end

---@param kind "field"|"global"
---@param holder table
---@param key any
---@return lk.Probe?
---@package
function Counters:add_entry(kind, holder, key)
  return self:add({
    kind = kind,
    holder = holder,
    key = key,
    get = function()
      return rawget(holder, key)
    end,
    set = function(value)
      rawset(holder, key, value)
    end,
  })
end

--- A layer of the library's has many settings, and counts in none.
---@param holder table
---@return boolean
local function is_library_layer(holder)
  local class = registry.is_module(holder) and debug.getmetatable(holder)
  local forward = class and (rawget(holder, "forward") or rawget(class, "forward"))
  return type(forward) == "function" and errors.is_in_library(debug.getinfo(forward, "S").source)
end

--- The table has been touched, and nothing has read it yet.
---@param holder table
---@param fields table a copy of it
function Counters:add_table(holder, fields)
  self.guarded[holder] = true
  local records, may_guess = self.history[holder] or {}, not is_library_layer(holder)
  for key, value in next, self.exposed[holder] and {} or fields do
    local is_known = records[key] and records[key].changes
    local is_likely = may_guess and self.guesses < MOST_GUESSES and type(key) == "string"
    local probe = type(value) == "number" and (is_known or is_likely) and self:add_entry("field", holder, key)
    if probe then
      self.holders[holder] = self.holders[holder] or {}
      self.holders[holder][key], self.guesses = probe, self.guesses + (is_known and 0 or 1)
      self.watches_library = self.watches_library or not probe.is_guess
    end
  end
  if self.holders[holder] then
    core.watch_closely(next(self.updating) ~= nil, self.watches_library)
  end
end

--- Code that the hook cannot follow may read any of the table's fields.
---@param holder table
function Counters:expose(holder)
  self.exposed[holder] = true
  for _, probe in next, self.holders[holder] or {} do
    self:reject(probe)
  end
end

--- No count in the table may stand still. This only leaves a note, since the hook would take a probe for its sentinel.
---@param holder table
function Counters:keep_true(holder)
  self.exposed[holder] = true
end

--- One of Lua's own C functions has been given a table that has probes.
---@param fn function
---@param holder table
---@param key any the argument after the table
---@param thread thread
function Counters:lend(fn, holder, key, thread)
  local caller = not BLIND[fn] and debug.getinfo(thread, 1, "S")
  if BLIND[fn] or caller and caller.source == REGISTRY_SOURCE then
    return
  end
  local is_raw = fn == rawget or fn == rawset
  for own_key, probe in next, self.holders[holder] do
    if is_raw and rawequal(own_key, key) or not is_raw and not (FOR_LISTS[fn] and type(own_key) == "string") then
      self:reject(probe)
    end
  end
end

--- Returns what the script's read of a global is to give. Any code can reach an environment, so that never holds a
--- sentinel.
---@param environment table
---@param key any
---@return any
function Counters:read_global(environment, key)
  if self.globals[key] == nil and type(key) == "string" then
    self.globals[key] = type(rawget(environment, key)) == "number" and self:add_entry("global", environment, key) or
      false
  end
  local probe = self.globals[key]
  if probe and self.active[probe] then
    self:notice_assignment(probe)
    probe.is_met = false -- the hook sets this again at once, unless this is a thread or a finalizer that has none
    if probe.is_met and self.active[probe] and rawequal(probe.holder, environment) then
      return probe
    end
    self:reject(probe)
  end
  return environment[key]
end

--- The hook has met a sentinel in a slot. Returns the number to put there.
---@param is_in_script boolean
---@param probe lk.Probe
---@param slot integer
---@return number?
function Counters:meet(is_in_script, probe, slot)
  local is_read = probe.is_hidden
  if probe.kind == "global" then
    is_read, probe.is_met = probe.is_met, not is_in_script
    if not is_in_script then
      return nil
    end
  end
  if is_read and self.active[probe] then
    if probe.update or not is_in_script then
      self:reject(probe)
    else
      probe.update, self.updating[probe] = update.new(slot), true
      core.watch_closely(true, self.watches_library)
    end
  end
  return probe.value
end

--- The script is about to run an instruction, while an update is under way.
---@param thread thread
---@param has_called boolean whether any function has been called since its last one
function Counters:step(thread, has_called)
  for probe in next, self.updating do
    self:notice_assignment(probe)
    local verdict = probe.update and probe.update:follow(thread, has_called, probe.kind == "global")
    if verdict == "used" then
      self:reject(probe)
    elseif verdict == "counted" then
      probe.update, probe.has_counted, self.updating[probe] = nil, true, nil
      self:cover(probe)
    end
  end
  core.watch_closely(next(self.updating) ~= nil, self.watches_library)
end

--- Puts everything back.
function Counters:withdraw()
  for probe in next, self.active do
    self:notice_assignment(probe)
    uncover(probe)
    if probe.update or (probe.kind == "global" and self.guarded or self.exposed)[probe.holder] then
      self:reject(probe)
    end
  end
  self.active = {}
  if self.collect_at then
    collectgarbage("restart")
  end
end

--- Call this once the function has returned, for each change that it made. Returns the record of a counter.
---@param change lk.Change
---@param is_final boolean whether replays will depend on the answer
---@return lk.NumberRecord?
function Counters:judge(change, is_final)
  if not change.holder or type(change.old) ~= "number" or type(change.new) ~= "number" then
    return nil
  end
  local record = record_of(self.history, change.holder, change.key)
  record.changes = true
  for probe in next, record.is_used and {} or self.sentinels do
    -- The library's reads of a field that was only a guess have not been watched.
    if probe.record == record and probe.has_counted and not (is_final and probe.is_guess and probe.kind == "field") then
      return record
    end
  end
  return nil
end

---@return lk.NumberHistory
function counters.new_history()
  return setmetatable({}, { __mode = "k" })
end

---@param history lk.NumberHistory
---@return lk.Counters
function counters.new(history)
  local self = { history = history, sentinels = {}, holders = {}, active = {}, updating = {}, globals = {} }
  self.exposed, self.guarded, self.guesses, self.watches_library = {}, {}, 0, false
  return setmetatable(self, Counters)
end

return counters
