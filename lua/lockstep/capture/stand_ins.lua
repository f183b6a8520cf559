--- Two kinds of table hold much that changes and that a captured function never reads: its environment, and the
--- library's objects, such as a schedule. While a call is watched, metamethods stand in for their fields, and report
--- each one that the script uses.
local stand_ins = {}

---@alias lk.NoteVariable fun(variable: lk.Variable)

---@class lk.HiddenObject
---@field metatable table its own
---@field stand_in table
---@field fields table those that are hidden now

---@class lk.StandIns
---@field environments table<table, table> by stand-in
---@field package note lk.NoteVariable?
---@field package read_global fun(environment: table, key: any): any
---@field package upvalues { fn: function, place: integer, stand_in: table }[]
---@field package objects table<table, lk.HiddenObject>
---@field package is_hiding boolean?
local StandIns = {}
StandIns.__index = StandIns

local function index(holder, key)
  return holder[key]
end

--- Gives the function an environment that passes each access on to its own, and returns that.
---@param fn function
---@param place integer of the upvalue
---@return table
function StandIns:replace_environment(fn, place)
  local environment, noted = select(2, debug.getupvalue(fn, place)), {}
  local function use(key)
    local function get()
      local found, value = pcall(index, environment, key) -- a strict environment raises
      return (found or nil) and value
    end
    if self.note and type(key) == "string" and not noted[key] then
      noted[key] = true
      local function set(value)
        environment[key] = value
      end
      self.note({ name = key, value = get(), get = get, set = set, holder = environment, key = key })
    end
  end
  -- Each drops the stand-in, which would otherwise be left in a slot of the script's and look like a use of _ENV.
  local stand_in = setmetatable({}, {
    __index = function(_, key)
      _ = nil
      use(key)
      return (self.note and self.read_global or index)(environment, key)
    end,
    __newindex = function(_, key, value)
      _ = nil
      use(key)
      environment[key] = value
    end,
  })
  self.environments[stand_in] = environment
  self.upvalues[#self.upvalues + 1] = { fn = fn, place = place, stand_in = stand_in }
  debug.setupvalue(fn, place, stand_in)
  return stand_in
end

--- From now on the object's fields are hidden whenever the script's own code runs. The library always sees it whole.
---@param object table
---@param name string
function StandIns:add_object(object, name)
  local metatable, stand_in, initial, noted = debug.getmetatable(object), {}, {}, {}
  for key, value in next, metatable do
    stand_in[key] = value
  end
  for key, value in next, object do
    initial[key] = value
  end
  local function use(key)
    self:show_fields() -- they are still hidden only for a finalizer, which runs with no hook
    if type(key) == "string" and not noted[key] and self.note then
      noted[key] = true
      self.note({
        name = ("%s.%s"):format(name, key),
        value = initial[key],
        get = function()
          return rawget(object, key)
        end,
        set = function(value)
          rawset(object, key, value)
        end,
      })
    end
  end
  function stand_in.__index(_, key)
    use(key)
    return object[key]
  end

  function stand_in.__newindex(_, key, value)
    use(key)
    object[key] = value
  end

  local was_hiding = self.is_hiding
  self:show_fields()
  self.objects[object] = { metatable = metatable, stand_in = stand_in, fields = {} }
  if was_hiding then
    self:hide_fields()
  end
end

function StandIns:hide_fields()
  self.is_hiding = true
  for object, hidden in next, self.objects do
    for key, value in next, object do
      if type(key) == "string" then
        hidden.fields[key] = value
        object[key] = nil
      end
    end
    debug.setmetatable(object, hidden.stand_in)
  end
end

function StandIns:show_fields()
  for object, hidden in next, self.is_hiding and self.objects or {} do
    debug.setmetatable(object, hidden.metatable)
    for key, value in next, hidden.fields do
      rawset(object, key, value)
      hidden.fields[key] = nil
    end
  end
  self.is_hiding = false
end

--- Puts everything back.
function StandIns:withdraw()
  self.note = nil
  for _, upvalue in ipairs(self.upvalues) do
    if rawequal(select(2, debug.getupvalue(upvalue.fn, upvalue.place)), upvalue.stand_in) then
      debug.setupvalue(upvalue.fn, upvalue.place, self.environments[upvalue.stand_in])
    end
  end
  self:show_fields()
end

---@param note lk.NoteVariable is told of each field that the script uses, with its value before the call
---@param read_global fun(environment: table, key: any): any
---@return lk.StandIns
function stand_ins.new(note, read_global)
  local self = { note = note, read_global = read_global, environments = {}, upvalues = {}, objects = {} }
  return setmetatable(self, StandIns)
end

return stand_ins
