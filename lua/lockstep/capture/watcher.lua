--- A watcher runs a function once, and makes a guard for each piece of Lua state just before the function can first use
--- it. What the function never handles gets no guard, however large it is and however often it changes.
---
--- A value is known if a guard holds it, which shows that it is older than the call. Nothing that the call makes is
--- known. A known table is pending until it appears in a running function, and is then touched: it gets a guard, and
--- its fields become known. lua/bind/tensor/watcher.c reports those moments.
local core = require("lockstep.core")
local counters = require("lockstep.capture.counters")
local current = require("lockstep.capture.current")
local defer = require("lockstep.defer")
local errors = require("lockstep.errors")
local guards = require("lockstep.capture.guards")
local opaque = require("lockstep.capture.opaque")
local registry = require("lockstep.nn.registry")
local snapshot = require("lockstep.nn.snapshot")
local stand_ins = require("lockstep.capture.stand_ins")
local stepped = require("lockstep.optim.stepped")

--- Every call compares the tables that the function reads. At this size that takes a millisecond, which is more than a
--- replay can be expected to save.
local MOST_ENTRIES = 10000

---@class lk.Watcher
---@field guards lk.Guards
---@field counters lk.Counters
---@field names table<any, string> of the known values
---@field package fn function|table
---@field package pending table<any, true>
---@field package met table<function, boolean> whether the call made the function
---@field package called table<function, boolean> whether the script has called the function itself
---@field package upvalues table<lightuserdata, true>
---@field package sources table<function, string>
---@field package stand_ins lk.StandIns
local Watcher = {}
Watcher.__index = Watcher

local OBJECTS = { table = true, userdata = true, thread = true, ["function"] = true }

--- These C functions look no deeper than the fields of their arguments.
local SHALLOW = { [core.is_tensor] = true }
for fn in next, opaque.standard do
  SHALLOW[fn] = true
end

--- Says that the value is older than the call.
---@param value any
---@param name string for messages
function Watcher:know(value, name)
  if OBJECTS[type(value)] and not self.names[value] then
    self.names[value] = name -- this comes first, since the hook may touch the value as soon as it is pending
    self.pending[value] = type(value) ~= "function" or nil
  end
end

---@param value any
---@param name string
---@package
function Watcher:know_and_touch(value, name)
  self:know(value, name)
  if self.pending[value] then
    self:touch(true, value)
  end
end

---@param value function|userdata|thread
---@package
function Watcher:check_for_hidden_state(value)
  local kind = opaque.describe(value)
  if kind then
    self.guards:give_up("it uses %s, %s whose state cannot be watched", self.names[value], kind)
  end
end

---@param holder table
---@param name string
---@package
function Watcher:add_table(holder, name)
  local fields = self.guards:add_table(holder, name, registry.is_module(holder) and math.huge or MOST_ENTRIES)
  if not fields then
    return self.guards:give_up("it reads %s, a table of more than %d entries; read that outside, and pass what is "
      .. "needed", name, MOST_ENTRIES)
  end
  for key, value in next, fields do
    if OBJECTS[type(value)] or OBJECTS[type(key)] then
      self:know(value, guards.field_name(name, key))
      self:know(key, "a key of " .. name)
    end
  end
  self.counters:add_table(holder, fields)
  if type(fields.__index) == "table" then
    self.counters:expose(fields.__index)
  end
  -- Lua reads these itself, so they appear in no function.
  self:know_and_touch(fields.__index, name)
  self:know_and_touch(fields.__newindex, name)
end

--- Returns the value to put in the place of a stand-in.
---@param is_in_script boolean
---@param value table|userdata|thread
---@return table?
---@package
function Watcher:touch(is_in_script, value)
  local name, environment = self.names[value], self.stand_ins.environments[value]
  if environment then -- the script takes _ENV as a value, so it may read any global
    if is_in_script then
      self:know_and_touch(environment, "_ENV")
      return environment
    end
  elseif type(value) == "table" then
    self.pending[value] = nil
    local metatable = debug.getmetatable(value)
    if opaque.library_class(value) then
      opaque.add_methods(self.sources, value, name)
      self.stand_ins:add_object(value, name)
    else
      self:add_table(value, name)
    end
    self:know_and_touch(metatable, metatable and rawget(metatable, "class_name") or "the metatable of " .. name)
  elseif core.is_tensor(value) then
    self.pending[value] = nil
    self.guards:add_tensor(value --[[@as lk.Tensor]])
  elseif is_in_script then
    self.pending[value] = nil
    self:check_for_hidden_state(value)
  end
  return nil
end

--- A function that first appears in the one whose text holds it has just been made there.
---@param is_in_script boolean
---@param fn function
---@param running function
---@package
function Watcher:meet(is_in_script, fn, running)
  local inner, outer = is_in_script and debug.getinfo(fn, "S"), debug.getinfo(running, "S")
  self.met[fn] = inner and inner.source == outer.source and (outer.what == "main"
    or outer.linedefined <= inner.linedefined and inner.lastlinedefined <= outer.lastlinedefined)
end

---@param fn function
---@param place integer
---@package
function Watcher:add_upvalue(fn, place)
  local name, value = debug.getupvalue(fn, place)
  local id = debug.upvalueid(fn, place)
  if self.upvalues[id] then
    return
  elseif type(value) == "table" and (name == "_ENV" or rawequal(value, _G)) then
    self.upvalues[id] = true
    self.pending[self.stand_ins:replace_environment(fn, place)] = true
  elseif self.names[fn] or not self.met[fn] then -- a new closure's upvalues are its maker's locals and upvalues
    self.upvalues[id] = true
    local variable = { name = name, value = value, holder = id, key = 1 }
    function variable.get()
      return (select(2, debug.getupvalue(fn, place)))
    end

    function variable.set(new)
      debug.setupvalue(fn, place, new)
    end

    self.guards:add_variable(variable)
    self.counters:add_upvalue(variable)
    -- Lua can index an upvalue where it is, so the table need never appear.
    self:know_and_touch(value, name)
  end
end

---@param is_from_script boolean
---@param fn function
---@package
function Watcher:call(is_from_script, fn)
  self.called[fn] = is_from_script
  local info = debug.getinfo(fn, "Su")
  if is_from_script and self.sources[fn] then
    self.guards:give_up("it calls %s, which a replay cannot repeat; call that outside", self.sources[fn])
  elseif info.what == "C" then
    return self.names[fn] and self:check_for_hidden_state(fn)
  elseif not errors.is_in_library(info.source) then
    for place = 1, info.nups do
      self:add_upvalue(fn, place)
    end
  end
end

--- A C function has been given the table, and may read those inside it, as lk.tensor does.
---@param holder table
---@param seen? table<table, true>
---@package
function Watcher:hand_over(_, holder, seen)
  if self.pending[holder] then
    self:touch(false, holder)
  end
  if not registry.is_module(holder) then -- C code only passes a module on
    self.counters:expose(holder)
  end
  seen = seen or {}
  if not seen[holder] and not debug.getmetatable(holder) and not self.guards.opaque then
    seen[holder] = true
    for _, value in next, holder do
      if type(value) == "table" then
        self:hand_over(_, value, seen)
      end
    end
  end
end

---@package
function Watcher:read(is_in_script, sentinel, slot)
  return self.counters:meet(is_in_script, sentinel, slot)
end

---@package
function Watcher:lend(_, fn, holder, key, thread)
  self.counters:lend(fn, holder, key, thread)
end

---@package
function Watcher:step(_, thread, has_called)
  self.counters:step(thread, has_called)
end

---@param is_in_script boolean
---@package
function Watcher:enter_frame(is_in_script)
  if is_in_script then
    self.stand_ins:hide_fields()
  end
  self.counters:hide(is_in_script)
end

---@package
function Watcher:leave_frame()
  self.stand_ins:show_fields()
  self.counters:show()
end

--- Calls the function. The guards are complete when this returns.
---@param list lk.Packed
---@return lk.Packed results
function Watcher:run(list)
  local _ <close> = snapshot.listen(function(module)
    self:know(module, module.class_name)
  end)
  local _ <close> = defer(function()
    local failure = core.stop_watching()
    current.watcher = nil
    self.stand_ins:withdraw()
    self.counters:withdraw()
    if failure then
      self.guards:give_up("what it reads could not be watched (%s)", failure)
    end
  end, function()
    current.watcher = self
    core.start_watching(self, self.pending, self.met, self.called, SHALLOW, self.counters.sentinels,
      self.counters.holders, self.touch, self.meet, self.call, self.hand_over, self.read, self.lend, self.step,
      self.enter_frame, self.leave_frame)
  end)
  return table.pack(self.fn(table.unpack(list, 1, list.n)))
end

---@param fn function|table
---@param objects any[] the arguments that are passed as they are
---@param history lk.NumberHistory
---@return lk.Watcher
return function(fn, objects, history)
  local weak = { __mode = "k" }
  local self = { fn = fn, guards = guards.new(), names = {}, pending = {}, upvalues = {}, sources = opaque.sources() }
  self.met, self.called = setmetatable({}, weak), setmetatable({}, weak)
  setmetatable(self, Watcher)
  self.counters = counters.new(history)
  self.stand_ins = stand_ins.new(function(variable)
    self.guards:add_variable(variable)
    self:know(variable.value, variable.name)
  end, function(environment, key)
    return self.counters:read_global(environment, key)
  end)
  -- What has a name from the start never becomes pending. A capture's replay hooks watch the optimizers' groups.
  for _, optimizer in ipairs(stepped.since(0)) do
    for _, group in ipairs(optimizer.param_groups) do
      self.names[group] = type(group) == "table" and not getmetatable(group) and "a parameter group" or nil
    end
  end
  for name, library in next, package.loaded do
    self.names[library] = tostring(name):find("^lockstep%f[.\0]") and name or self.names[library]
  end
  for name, library in next, package.loaded do -- the function may get any of these from require
    self:know(not rawequal(library, _G) and library, tostring(name))
  end
  self:know(fn, "the function")
  for _, object in ipairs(objects) do
    self:know(object, "an argument")
  end
  return self
end
