--- Guards hold the Lua state that one call of a function used besides its arguments, as that call found it. A capture
--- is good only while that state is the same. lockstep.capture.watcher makes them.
local core = require("lockstep.core")
local current = require("lockstep.capture.current")
local hooks = require("lockstep.nn.hooks")
local registry = require("lockstep.nn.registry")

local guards = {}

---@class lk.Variable an upvalue, a global, or a field of one of the library's objects
---@field name string
---@field value any
---@field get fun(): any
---@field set fun(value: any)
---@field holder? table|lightuserdata with the key, this identifies a global or an upvalue from one call to the next
---@field key any

---@class lk.WatchedTable
---@field holder table
---@field name string
---@field metatable table?
---@field fields table
---@field size integer
---@field ignored table<any, true>

---@class lk.Guards
---@field opaque string? why the state that the call used is not all here
---@field counters { name: string, record: lk.NumberRecord }[] which have no guard
---@field package variables table<integer, lk.Variable>
---@field package tables lk.WatchedTable[]
---@field package tensors lk.Tensor[]
---@field package outputs { get: (fun(): any), name: string, form: string? }[] variables whose tensor the call replaces
---@field package module_hooks table<lk.Module, table|false>
---@field package hook_changes integer
---@field package assigned table<string, true> the names of what the call changed
local Guards = {}
Guards.__index = Guards

---@param name string of a table
---@param key any
---@return string
function guards.field_name(name, key)
  local kind = type(key)
  return (kind == "string" and "%s.%s" or "%s[%s]"):format(name, (kind == "string" or kind == "number") and key or "?")
end

--- No call will match these guards.
---@param format string
function Guards:give_up(format, ...)
  self.opaque = self.opaque or format:format(...)
end

---@param variable lk.Variable
function Guards:add_variable(variable)
  self.variables[#self.variables + 1] = variable
end

--- Returns a copy of the fields, or nil if there are too many.
---@param holder table
---@param name string
---@param most_entries number
---@return table?
function Guards:add_table(holder, name, most_entries)
  local fields, size = {}, 0
  for key, value in next, holder do
    fields[key], size = value, size + 1
    if size > most_entries then
      return nil
    end
  end
  self.tables[#self.tables + 1] =
  { holder = holder, name = name, metatable = debug.getmetatable(holder), fields = fields, size = size, ignored = {} }
  if registry.is_module(holder) then
    self.module_hooks[holder] = hooks.attached[holder] or false
  end
  return fields
end

---@param tensor lk.Tensor
function Guards:add_tensor(tensor)
  self.tensors[#self.tensors + 1] = not core.is_freed(tensor) and tensor or nil
end

--- This is all that a capture can learn of a tensor without counting as having used it.
---@param value any
---@return "live"|"freed"|nil
local function form_of(value)
  return core.is_tensor(value) and (core.is_freed(value) and "freed" or "live") or nil
end

---@class lk.Change
---@field name string
---@field reason string
---@field old any
---@field new any
---@field holder? table|lightuserdata
---@field key any
---@field get? fun(): any
---@field set? fun(value: any)
---@field ignore? fun()

---@param watched lk.WatchedTable
---@param changes table[]
local function add_changed_fields(watched, changes)
  local holder, fields, keys = watched.holder, watched.fields, {}
  for _, side in ipairs({ holder, fields }) do
    for key in next, side do
      keys[key] = not watched.ignored[key] and not core.same_value(fields[key], rawget(holder, key)) or nil
    end
  end
  for key in next, keys do
    changes[#changes + 1] = {
      name = guards.field_name(watched.name, key),
      holder = holder,
      key = key,
      old = fields[key],
      new = rawget(holder, key),
      get = function()
        return rawget(holder, key)
      end,
      set = function(value)
        holder[key] = value
      end,
      ignore = function()
        watched.size = watched.size - (fields[key] == nil and 0 or 1)
        watched.ignored[key], fields[key] = true, nil
      end,
    }
  end
end

--- Lists what is no longer as it was found.
---@param needs_only_one? boolean
---@return lk.Change[]
function Guards:changes(needs_only_one)
  local changes = { self.opaque and { name = "", reason = self.opaque } }
  for place, variable in next, self.variables do
    local value = variable.get()
    if not core.same_value(value, variable.value) then
      local function ignore()
        self.variables[place] = nil
      end
      changes[#changes + 1] = {
        name = variable.name,
        holder = variable.holder,
        key = variable.key,
        old = variable.value,
        new = value,
        get = variable.get,
        set = variable.set,
        ignore = ignore,
      }
    end
  end
  for _, watched in ipairs(self.tables) do
    if needs_only_one and changes[1] then
      break
    elseif not rawequal(debug.getmetatable(watched.holder), watched.metatable) then
      changes[#changes + 1] = { name = "the metatable of " .. watched.name }
    elseif core.count_same_fields(watched.holder, watched.fields, watched.ignored) ~= watched.size then
      add_changed_fields(watched, changes)
    end
  end
  for _, counter in ipairs(self.counters) do
    changes[#changes + 1] = counter.record.is_used and { name = counter.name } or nil
  end
  for _, output in ipairs(self.outputs) do
    changes[#changes + 1] = form_of(output.get()) ~= output.form and { name = output.name } or nil
  end
  for _, tensor in ipairs(self.tensors) do
    changes[#changes + 1] = core.is_freed(tensor) and { name = "a tensor that has been freed" } or nil
  end
  local hooks_differ = self.hook_changes ~= current.hook_changes
  for module, attached in next, self.module_hooks do
    hooks_differ = hooks_differ or (hooks.attached[module] or false) ~= attached
  end
  changes[#changes + 1] = hooks_differ and { name = "a hook" } or nil
  for _, change in ipairs(changes) do
    change.reason = change.reason or (self.assigned[change.name]
      and "the function changes %s; do that outside it" or "%s had changed"):format(change.name)
  end
  return changes
end

--- Returns what the call that has just ended assigned, apart from its counters.
---@param counters lk.Counters
---@param is_captured boolean
---@return lk.Change[]
---@package
function Guards:find_assignments(counters, is_captured)
  local assignments = {}
  self.hook_changes = current.hook_changes
  for _, change in ipairs(self:changes()) do
    local record = counters:judge(change, is_captured)
    if record then
      change.ignore()
      self.counters[#self.counters + 1], self.assigned[change.name] = { name = change.name, record = record }, true
    elseif change.set then
      assignments[#assignments + 1], self.assigned[change.name] = change, true
    end
  end
  return assignments
end

--- Call this once a warm-up has run. A tensor that it has kept, perhaps in a cache, does not call for another.
---@param counters lk.Counters
function Guards:settle_warm_up(counters)
  for _, change in ipairs(self:find_assignments(counters, false)) do
    if core.is_tensor(change.new) then
      change.ignore()
    end
  end
end

--- Returns whether a copy would do for a value that the call has made. It would not for a closure or a tensor that
--- collects a gradient, nor for a table that holds one of those, or a table or tensor from before the call.
---@param value any
---@param known table<any, any>
---@param seen table<table, true>
---@return boolean
local function can_be_copied(value, known, seen)
  if type(value) == "function" then
    return known[value] ~= nil
  elseif core.is_tensor(value) then
    return not known[value] and not core.is_freed(value) and not (value.requires_grad and value.is_leaf)
  elseif type(value) ~= "table" or seen[value] then
    return true
  elseif known[value] then
    return false
  end
  seen[value] = true
  for _, entry in next, value do
    if not can_be_copied(entry, known, seen) then
      return false
    end
  end
  return true
end

---@class lk.Assignment: lk.Change
---@field set fun(value: any)
---@field is_made boolean whether the call made the new value, so that each replay must assign a copy of it
---@field replaces_tensor boolean

--- Call this once a captured call has run. Whatever it assigned must have its old value before a replay, which then
--- assigns it again. So a function that uses a count of its calls is never replayed. A variable in which it keeps its
--- latest result never returns to its old value either, but there any tensor will do.
---@param known table<any, any> the values that are older than the call
---@param counters lk.Counters
---@return lk.Assignment[]
function Guards:settle(known, counters)
  local assignments, moved = self:find_assignments(counters, true) --[=[@as lk.Assignment[]]=], {}
  for _, assignment in ipairs(assignments) do
    moved[core.is_tensor(assignment.new) and assignment.new] = true
  end
  for _, assignment in ipairs(assignments) do
    local old, new, form = assignment.old, assignment.new, form_of(assignment.new)
    assignment.is_made = not known[new] and (type(new) == "table" or type(new) == "function" or form == "live")
    assignment.replaces_tensor = form ~= nil and core.is_tensor(old)
    if assignment.is_made and not can_be_copied(new, known, {}) then
      self:give_up("it gives %s a new value of which a replay could make no copy", assignment.name)
      assignment.is_made = false
    elseif assignment.replaces_tensor and not known[new] and not moved[old] then
      assignment.ignore()
      self.outputs[#self.outputs + 1] = { get = assignment.get, name = assignment.name, form = form_of(old) }
    end
  end
  return assignments
end

---@return lk.Guards
function guards.new()
  local self = { variables = {}, tables = {}, tensors = {}, outputs = {}, module_hooks = {}, assigned = {} }
  self.counters, self.hook_changes = {}, current.hook_changes
  return setmetatable(self, Guards)
end

return guards
