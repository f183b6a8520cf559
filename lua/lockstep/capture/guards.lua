--- Guards watch the Lua state that a function can read besides its arguments: its upvalues, the globals that it names,
--- and the tables, modules and functions that those lead to. A capture is good only while those stay as it found them.
local bytecode = require("lockstep.bytecode")
local core = require("lockstep.core")
local current = require("lockstep.capture.current")
local errors = require("lockstep.errors")
local hooks = require("lockstep.nn.hooks")
local registry = require("lockstep.nn.registry")

local guards = {}

--- This maps each function that lk.capture has made to the one that it calls.
guards.originals = setmetatable({}, { __mode = "k" })

--- Every call compares what is watched. So a table with more entries is taken for data, and only a module is looked
--- into once there are this many tables.
local MOST_ENTRIES, MOST_TABLES = 256, 2048

local STANDARD = { "_G", "coroutine", "debug", "io", "math", "os", "package", "string", "table", "utf8" }

---@class lk.Variable an upvalue or a global
---@field name string
---@field value any
---@field get fun(): any
---@field set fun(value: any)
---@field users? { fn: function, place: integer }[] of an upvalue
---@field counts_above? number of a counter, whose values above this are all alike to the function

---@class lk.WatchedTable
---@field holder table
---@field name string
---@field fields table
---@field size integer
---@field ignored table<any, true>

---@class lk.Guards
---@field package seen table<any, true>
---@field package variables lk.Variable[]
---@field package users table<lightuserdata, { fn: function, place: integer }[]> for each upvalue
---@field package tables lk.WatchedTable[]
---@field package tensors lk.Tensor[]
---@field package module_hooks table<lk.Module, table|false>
---@field package hook_changes integer
---@field package assignments fun()[] that the function made, and a replay repeats
local Guards = {}
Guards.__index = Guards

--- Returns whether the value is one of the library's objects, such as an optimizer or a loader.
---@param value table
---@return boolean
function guards.is_library_object(value)
  local metatable = debug.getmetatable(value)
  return tostring(metatable and rawget(metatable, "__name")):find("^lockstep%.") ~= nil
end

--- Returns the names among a function's constants, which include those of its globals.
---@param fn function
---@return table<string, true>
function guards.names_in(fn)
  local code, names = string.dump(fn, true), {}
  for size, first in code:gmatch("\4([\x82-\xA9])()") do
    local name = code:sub(first --[[@as integer]], first + size:byte() - 0x82)
    names[name] = name:find("^[%a_][%w_]*$") and true or nil
  end
  return names
end

local function index(holder, key)
  return holder[key]
end

---@param name string
---@param get fun(): any
---@param set fun(value: any)
---@param users? { fn: function, place: integer }[]
---@package
function Guards:add_variable(name, get, set, users)
  self.variables[#self.variables + 1] = { name = name, value = get(), get = get, set = set, users = users }
  self:add(get(), name)
end

---@param fn function
---@param environment table
---@package
function Guards:add_globals(fn, environment)
  for name in next, guards.names_in(fn) do
    self:add_variable(name, function()
      local found, value = pcall(index, environment, name) -- a strict environment raises
      return (found or nil) and value
    end, function(value)
      environment[name] = value
    end)
  end
end

---@param fn function
---@package
function Guards:add_function(fn)
  local info = debug.getinfo(fn, "Su")
  if info.what == "C" or errors.is_in_library(info.source) then
    return self:add(guards.originals[fn], "")
  end
  for place = 1, info.nups do
    local name, value = debug.getupvalue(fn, place)
    local id = debug.upvalueid(fn, place)
    if name == "_ENV" or rawequal(value, _G) then
      self:add_globals(fn, value)
    elseif self.users[id] then
      table.insert(self.users[id], { fn = fn, place = place })
    else
      self.users[id] = { { fn = fn, place = place } }
      self:add_variable(name, function()
        return (select(2, debug.getupvalue(fn, place)))
      end, function(new)
        debug.setupvalue(fn, place, new)
      end, self.users[id])
    end
  end
end

--- Watches the methods of a value's class, and of those that it extends.
---@param value table
---@package
function Guards:add_methods(value)
  local class = debug.getmetatable(value)
  while class and not self.seen[class] do
    self.seen[class] = true
    for name, method in next, class do
      if type(method) == "function" then
        self:add(method, name)
      end
    end
    class = registry.is_module(value) and rawget(class, "super")
  end
end

---@param holder table
---@param name string
---@package
function Guards:add_table(holder, name)
  local is_module, fields, size = registry.is_module(holder), {}, 0
  if not is_module and (#self.tables >= MOST_TABLES or guards.is_library_object(holder)) then
    return
  end
  for key, value in next, holder do
    fields[key], size = value, size + 1
    if size > MOST_ENTRIES and not is_module then
      return
    end
  end
  self.tables[#self.tables + 1] = { holder = holder, name = name, fields = fields, size = size, ignored = {} }
  if is_module then
    self.module_hooks[holder] = hooks.attached[holder] or false
    self:add(hooks.attached[holder], "a hook of " .. name)
  end
  for key, value in next, fields do
    self:add(value, ("%s.%s"):format(name, type(key) == "userdata" and "?" or key))
  end
  self:add_methods(holder)
end

--- Watches what the value leads to.
---@param value any
---@param name string for messages
function Guards:add(value, name)
  local kind = type(value)
  if kind ~= "table" and kind ~= "function" and not core.is_tensor(value) or self.seen[value] then
    return
  end
  self.seen[value] = true
  if kind == "table" then
    self:add_table(value, name)
  elseif kind == "function" then
    self:add_function(value)
  elseif not core.is_freed(value) then
    self.tensors[#self.tensors + 1] = value
  end
end

local function same(a, b)
  return rawequal(a, b) and math.type(a) == math.type(b) or a ~= a and b ~= b
end

---@param watched lk.WatchedTable
---@return boolean
local function is_intact(watched)
  local fields, ignored, size = watched.fields, watched.ignored, 0
  for key, value in next, watched.holder do
    if rawequal(fields[key], value) then
      size = size + 1
    elseif not ignored[key] then
      return false
    end
  end
  return size == watched.size
end

---@class lk.Change
---@field name string
---@field old any
---@field new any
---@field set? fun(value: any)
---@field ignore? fun()
---@field variable? lk.Variable

---@param watched lk.WatchedTable
---@param changes lk.Change[]
local function add_changed_fields(watched, changes)
  local holder, fields, keys = watched.holder, watched.fields, {}
  for _, side in ipairs({ holder, fields }) do
    for key in next, side do
      keys[key] = not watched.ignored[key] and not same(fields[key], rawget(holder, key)) or nil
    end
  end
  for key in next, keys do
    changes[#changes + 1] = {
      name = ("%s.%s"):format(watched.name, type(key) == "userdata" and "?" or key),
      old = fields[key],
      new = rawget(holder, key),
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
---@return lk.Change[]
function Guards:changes()
  local changes = {}
  for place, variable in next, self.variables do
    local value = variable.get()
    local is_counting = variable.counts_above and type(value) == "number" and value > variable.counts_above
    if not is_counting and not same(value, variable.value) then
      local function ignore()
        self.variables[place] = nil
      end
      changes[#changes + 1] = {
        name = variable.name,
        old = variable.value,
        new = value,
        set = variable.set,
        ignore = ignore,
        variable = variable,
      }
    end
  end
  for _, watched in ipairs(self.tables) do
    if not is_intact(watched) then
      add_changed_fields(watched, changes)
    end
  end
  for _, tensor in ipairs(self.tensors) do
    changes[#changes + 1] = core.is_freed(tensor) and { name = "a tensor that has been freed" } or nil
  end
  local hooks_differ = self.hook_changes ~= current.hook_changes
  for module, attached in next, self.module_hooks do
    hooks_differ = hooks_differ or (hooks.attached[module] or false) ~= attached
  end
  changes[#changes + 1] = hooks_differ and { name = "a hook" } or nil
  return changes
end

--- Returns the value above which a changed number makes no difference to any watched function, if it has got there.
---@param change lk.Change
---@return number?
local function counts_above(change)
  local users, last = change.variable and change.variable.users, -math.huge
  if not users or type(change.old) ~= "number" or type(change.new) ~= "number" then
    return nil
  end
  for _, user in ipairs(users) do
    last = math.max(last, bytecode.last_telling_count(user.fn, user.place))
  end
  return change.new > last and last or nil
end

--- Call this once the function has run. Whatever it assigned must have its old value before a replay, which then
--- assigns it again. A result that it keeps, or a mere count of its calls, never returns to its old value, so those are
--- left out. A number that the function uses is not left out, so one that branches on its count is never replayed.
---@return lk.Change[] left_out
function Guards:settle()
  local left_out = {}
  self.hook_changes = current.hook_changes
  for _, change in ipairs(self:changes()) do
    local set, new, above = change.set, change.new, counts_above(change)
    if above then
      change.variable.counts_above, change.variable.value = above, new
      left_out[#left_out + 1] = change
    elseif set and core.is_tensor(new) then
      change.ignore()
      left_out[#left_out + 1] = change
    elseif set then
      self.assignments[#self.assignments + 1] = function()
        set(new)
      end
    end
  end
  return left_out
end

function Guards:repeat_assignments()
  for _, assign in ipairs(self.assignments) do
    assign()
  end
end

---@param fn function|table
---@return lk.Guards
function guards.of(fn)
  local self = { seen = {}, variables = {}, tables = {}, tensors = {}, module_hooks = {}, assignments = {} }
  self.users, self.hook_changes = {}, current.hook_changes
  for _, name in ipairs(STANDARD) do
    self.seen[package.loaded[name] or name] = true
  end
  for name, library in next, package.loaded do
    self.seen[library] = tostring(name):find("^lockstep") and true or self.seen[library]
  end
  setmetatable(self, Guards):add(fn, "the function")
  return self
end

return guards
