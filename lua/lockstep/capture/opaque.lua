--- Some state is kept where no guard can compare it: in a clock, a file, a coroutine or another library's C code. This
--- module recognises the functions and values that lead to such state.
local core = require("lockstep.core")

local opaque = {}

--- These tell a capture what its replays must do, or refuse to be used in one.
local COOPERATING = { Optimizer = true, Schedule = true, Function = true, Loader = true, Guard = true }

--- This holds Lua's own functions. None of them looks deeper than the fields of a table that it is given.
---@type table<function, true>
opaque.standard = { [ipairs({})] = true }

--- This has the name of each function whose result comes from outside Lua's values.
---@type table<function, string>
local sources = { [core.time] = "lk.time" }

local file_methods = debug.getmetatable(io.stderr).__index
local libraries = { _G, coroutine, debug, io, math, os, string, table, utf8, file_methods }
for _, library in ipairs(libraries) do
  for _, fn in next, library do
    if type(fn) == "function" and debug.getinfo(fn, "S").what == "C" then
      opaque.standard[fn] = true
    end
  end
end

---@param prefix string
---@param library table
---@param names string
local function add_sources(prefix, library, names)
  for name in names:gmatch("%S+") do
    sources[library[name] or name] = prefix .. name
  end
end

add_sources("", _G, "dofile loadfile")
add_sources("os.", os, "clock date execute getenv remove rename time tmpname")
add_sources("io.", io, "lines open popen read tmpfile")
add_sources("a file's ", file_methods, "lines read seek")
add_sources("debug.", debug, "sethook") -- it would end the watch

--- Returns the class of one of the library's objects, such as an optimizer or a loader.
---@param value any
---@return string?
function opaque.library_class(value)
  local metatable = debug.getmetatable(value)
  local name = metatable and rawget(metatable, "__name")
  return type(name) == "string" and name:match("^lockstep%.(.*)") or nil
end

--- Returns the names of the functions that a captured one cannot call and still be replayed.
---@return table<function, string>
function opaque.sources()
  local lk = require("lockstep")
  add_sources("lk.", lk, "memory_stats fallback_stats")
  add_sources("dist.", lk.dist, "stats")
  return setmetatable({}, { __index = sources })
end

--- Adds those methods of one of the library's objects that report its state or change it.
---@param found table<function, string>
---@param object table
---@param name string
function opaque.add_methods(found, object, name)
  local methods = rawget(debug.getmetatable(object), "__index")
  local cooperates = COOPERATING[opaque.library_class(object)]
  for key, method in next, type(methods) == "table" and methods or {} do
    if type(method) == "function" and (not cooperates or key == "state_dict") then
      found[method] = ("%s:%s"):format(name, key)
    end
  end
end

--- Returns what a value from outside the call is, if its state is hidden.
---@param value function|userdata|thread
---@return string?
function opaque.describe(value)
  local wrapped = type(value) == "function" and select(2, debug.getupvalue(value, 1))
  if type(value) == "thread" or type(wrapped) == "thread" then
    return "a coroutine"
  elseif type(value) == "function" then
    return not opaque.standard[value] and not core.is_own_function(value) and "a C function" or nil
  end
  return not opaque.library_class(value) and not io.type(value --[[@as file*]]) and "a userdata" or nil
end

return opaque
