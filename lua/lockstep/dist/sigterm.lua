--- Puts off SIGTERM, Ctrl-C and a hang-up, so that all ranks can stop at one step.
local check = require("lockstep.check")
local collectives = require("lockstep.dist.collectives")
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local ops = require("lockstep.ops")

local SIGNAL_NAMES = { [1] = "SIGHUP", [2] = "SIGINT", [15] = "SIGTERM" }

---@class lk.SigtermCatch
---@field package open boolean
---@field package agreed? integer the number of the signal that `received` has reported
local Catch = { __name = "lockstep.SigtermCatch" }
Catch.__index = Catch

local catch_kind = check.kind("what catch_sigterm returned (a method is called with a colon)", function(value)
  return getmetatable(value) == Catch
end)

--- Whether any rank has had one of the signals. Every rank calls this, and all get the same answer.
---@return boolean
function Catch:received()
  check.argument("received", "self", self, catch_kind)
  local own = ops.full({ 1 }, core.sigterm_received(), { dtype = "int32" })
  local number = collectives.all_reduce(own, { op = "max" }):item()
  self.agreed = self.agreed or number > 0 and number or nil
  return self.agreed ~= nil
end

--- The name of the signal that `received` has reported, and the exit status that goes with it. Nil before that.
---@return string? name
---@return integer? status
function Catch:signal()
  local number = check.argument("signal", "self", self, catch_kind).agreed
  return SIGNAL_NAMES[number], number and 128 + number
end

--- The signals end the process again, and at once if one has come that `received` never reported.
function Catch:close()
  if check.argument("close", "self", self, catch_kind).open then
    self.open = false
    core.release_sigterm(self.agreed ~= nil)
  end
end

Catch.__close = Catch.close
errors.export(Catch)

--- Puts SIGTERM, Ctrl-C and a hang-up off until sigterm:received() asks, so that all ranks can stop at one step. The
--- launcher waits grace seconds before it kills the rank. A second Ctrl-C ends it at once.
---@usage dist.catch_sigterm({ grace = 30 })
---@param options? { grace?: number }
---@return lk.SigtermCatch
return function(options)
  local given = check.options("catch_sigterm", options, { grace = check.range("seconds, at most 10^6", 0, 1e6) })
  if not core.catch_sigterm(given.grace or 30) then
    errors.raise("catch_sigterm", "SIGTERM is being caught already; close the first catch")
  end
  return setmetatable({ open = true }, Catch)
end
