--- Scopes such as no_grad: each runs a function, or returns a guard for a `<close>` variable.
local check = require("lockstep.check")
local core = require("lockstep.core")
local errors = require("lockstep.errors")

local scope = {}

---@class lk.Guard
---@field package name string
---@field package origin string?
---@field package thread thread
---@field package opened userdata?
local Guard = { __name = "lockstep.Guard" }

function Guard:__close()
  if self.opened and not core.close_scope(self.opened) and coroutine.running() ~= self.thread then
    errors.raise(self.name, "a guard must be closed by the coroutine that opened it")
  end
  self.opened = nil
end

local guards = setmetatable({}, { __mode = "k" }) -- those that scripts hold

function Guard:__gc()
  -- A coroutine that was abandoned, or died of an error, never reached the end of its block.
  local status = coroutine.status(self.thread)
  local interrupted = (status == "suspended" or status == "dead") and debug.getinfo(self.thread, 0, "l")
  if self.opened and self.origin and not interrupted then
    errors.warn("%s: the guard of %s was never closed, so it stayed in force; write `local _ <close> = ...`, "
      .. "or pass a function", self.origin, self.name)
  end
end

--- For an exit that will run no finalizers.
function scope.report_open_guards()
  for guard in next, guards do
    Guard.__gc(guard)
    guard.origin = nil
  end
end

---@class lk.ScopeSetting
---@field name string
---@field key lightuserdata
---@field value integer
---@field owner? any what must live for the key to stay unique

---@param setting lk.ScopeSetting
---@param origin? string
---@return lk.Guard
local function open(setting, origin)
  local guard = setmetatable({ name = setting.name, origin = origin, thread = coroutine.running() }, Guard)
  guard.opened = core.open_scope(setting.key, setting.value, origin, setting.owner)
  return guard
end

--- With a function, calls it inside the scope and returns its results. Without, returns a guard.
---@param setting lk.ScopeSetting
---@param fn? function
---@return any ...
function scope.enter(setting, fn, ...)
  if fn == nil then
    local guard = open(setting, core.where())
    guards[guard] = true
    return guard
  end
  local metatable = getmetatable(fn)
  if not (type(metatable) == "table" and metatable.__call) then
    check.argument(setting.name, "its argument", fn, check.func)
  end
  local _ <close> = open(setting)
  return fn(...)
end

local NO_GRAD = { name = "no_grad", key = core.grad_scope_key, value = 0 }
local ENABLE_GRAD = { name = "enable_grad", key = core.grad_scope_key, value = 1 }

--- Ops inside record no graph.
---@param fn? function
---@return any ...
function scope.no_grad(fn, ...)
  return scope.enter(NO_GRAD, fn, ...)
end

--- Ops inside record a graph, even within no_grad or a backward.
---@param fn? function
---@return any ...
function scope.enable_grad(fn, ...)
  return scope.enter(ENABLE_GRAD, fn, ...)
end

local AUTOCAST = { name = "autocast", key = core.autocast_scope_key, value = 1 }
local NO_AUTOCAST = { name = "autocast", key = core.autocast_scope_key, value = 0 }

--- Products inside compute in bfloat16, and losses, softmax and norms in float32. With false, they do not.
---@param dtype "bfloat16"|false
---@param fn? function
---@return any ...
function scope.autocast(dtype, fn, ...)
  if dtype == "float16" then
    errors.raise("autocast", 'float16 is not offered yet, since it needs loss scaling; use "bfloat16"')
  elseif dtype ~= "bfloat16" and dtype ~= false then
    errors.raise("autocast", 'the first argument must be "bfloat16", or false to switch it off, got %s',
      errors.describe(dtype))
  end
  return scope.enter(dtype and AUTOCAST or NO_AUTOCAST, fn, ...)
end

--- Calls a function on behalf of backward, which records no graph and ignores the autocast that it was started in.
---@param fn function
---@return any ...
function scope.in_backward(fn, ...)
  local _ <close> = core.is_autocast_enabled() and open(NO_AUTOCAST)
  return scope.no_grad(fn, ...)
end

--- Does the same for a backward with create_graph, which does record a graph.
---@param fn function
---@return any ...
function scope.in_graph_backward(fn, ...)
  return scope.in_backward(scope.enable_grad, fn, ...)
end

return scope
