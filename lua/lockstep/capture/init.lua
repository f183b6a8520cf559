--- For each call, lk.capture chooses between a warm-up, a capture and a replay (core/capture/capture.h defines these).
--- The ranks that the function communicates with choose together, so they all keep the same capture in the same slot.
local check = require("lockstep.check")
local core = require("lockstep.core")
local counters = require("lockstep.capture.counters")
local defer = require("lockstep.defer")
local errors = require("lockstep.errors")
local groups = require("lockstep.dist.groups")
local captured_call = require("lockstep.capture.call")
local values = require("lockstep.capture.values")

local SLOTS, MOST_WARM_UPS = 8, 32

--- A capture costs several ordinary calls, so it spends a credit, which later calls earn back.
local MOST_CREDIT, CREDIT_FOR_REPLAY, CREDIT_FOR_ORDINARY_CALL = 16, 1 / 4, 1 / 64
local MISSES_BEFORE_WARNING = 32

--- Watching a call makes its Lua much slower. So once this many warm-ups in a row have led to no capture, only one in
--- WATCH_PERIOD is watched. That is a prime, so that it does not keep falling on one step of the script's own cycle.
local MOST_FUTILE_WARM_UPS, WATCH_PERIOD = 32, 17

--- A captured function is running its Lua, so any other that it calls becomes a part of it.
local is_running = false

---@class lk.Captured
---@field package fn function|table
---@field package party lk.Party
---@field package slots table<integer, lk.CapturedCall>
---@field package warm_ups lk.WarmUp[] the newest first
---@field package calls integer
---@field package misses integer calls since the last replay
---@field package futile integer warm-ups since the last call of another kind
---@field package obstacle string? the latest known reason for one of those
---@field package device string? the GPU of the latest warm-up that had one
---@field package credit number
---@field package history lk.NumberHistory
---@field package warned table<string, true> by topic
local Captured = {}
Captured.__index = Captured

---@param topic string
---@param format string
---@package
function Captured:warn_once(topic, format, ...)
  if not self.warned[topic] then
    self.warned[topic] = true
    errors.warn("%s: capture: %s", core.where(), format:format(...))
  end
end

---@param slot integer
---@package
function Captured:drop(slot)
  local call = self.slots[slot]
  self.slots[slot] = nil
  if call then
    call:free()
  end
end

---@param key string
---@return lk.WarmUp?
---@package
function Captured:find_warm_up(key)
  for _, warm_up in ipairs(self.warm_ups) do
    local change = warm_up.key == key and warm_up.guards:changes(true)[1]
    if change == nil then
      return warm_up
    end
    self.obstacle = change and change.reason or self.obstacle
  end
  return nil
end

--- This is a collective once the function has communicated.
---@param key string
---@return integer? slot to replay
---@return boolean is_ready to capture
---@return boolean needs_no_gpu
---@package
function Captured:choose(key)
  local own, fits_here = {}, false
  for slot = 1, SLOTS do
    local fit, obstacle = captured_call.OUTDATED, nil
    if self.slots[slot] then
      fit, obstacle = self.slots[slot]:fit(key)
    end
    own[slot], fits_here, self.obstacle = fit, fits_here or fit == captured_call.FITS, obstacle or self.obstacle
  end
  local warm_up = not fits_here and self:find_warm_up(key)
  own[SLOTS + 1] = self.credit >= 1 and (fits_here or warm_up and warm_up.device) and 1 or 0

  local agreed, chosen = self.party:agree(string.char(table.unpack(own))), nil
  for slot = 1, SLOTS do
    if agreed:byte(slot) == captured_call.OUTDATED then
      self:drop(slot)
    end
    chosen = chosen or agreed:byte(slot) == captured_call.FITS and slot or nil
  end
  return chosen, agreed:byte(SLOTS + 1) == 1, warm_up and not warm_up.device or false
end

--- Returns an empty slot. If there is none, it empties the one that was used longest ago.
---@return integer
---@package
function Captured:vacate_slot()
  local oldest = 1
  for slot = 1, SLOTS do
    if not self.slots[slot] then
      return slot
    end
    oldest = self.slots[slot].last_use < self.slots[oldest].last_use and slot or oldest
  end
  self:drop(oldest)
  return oldest
end

---@param arguments lk.CallArguments
---@return any ...
---@package
function Captured:run_warm_up(arguments)
  local is_watched = self.futile <= MOST_FUTILE_WARM_UPS or self.futile % WATCH_PERIOD == 0
  local warm_up, results = captured_call.warm_up(self.party, self.fn, arguments, is_watched and self.history or nil)
  self.device = warm_up.device or self.device
  local opaque = is_watched and warm_up.guards.opaque
  -- A first call may well read a file or load a module that later calls do not.
  if opaque and warm_up.device and self.futile > 1 then
    self:warn_once("", "its calls are ordinary ones, since %s", opaque)
    self.futile = math.max(self.futile, MOST_FUTILE_WARM_UPS)
  end
  if is_watched and not opaque then
    table.insert(self.warm_ups, 1, warm_up)
    self.warm_ups[MOST_WARM_UPS + 1] = nil
  end
  self.obstacle = opaque or self.obstacle
  self.misses = warm_up.device and self.misses or 0
  return table.unpack(results, 1, results.n)
end

---@param arguments lk.CallArguments
---@return any ...
---@package
function Captured:capture(arguments)
  local slot, warm_up = self:vacate_slot(), self:find_warm_up(arguments.key)
  self.credit = self.credit - 1
  local device = assert(warm_up and warm_up.device or self.device)
  local call, obstacle = captured_call.capture(self.party, self.fn, arguments, device, self.history)
  call.last_use = self.calls
  self.slots[slot], self.obstacle = not obstacle and call or nil, obstacle or self.obstacle
  for _, counter in ipairs(obstacle and {} or call.guards.counters) do
    self:warn_once(counter.name, "the function assigns to %s, which its replays will not do", counter.name)
  end
  return call:finish(arguments.inputs)
end

--- Until the result is closed, the function's own Lua may run.
---@return table closer
---@package
function Captured:enter()
  local known_groups = self.party:count_groups()
  return defer(function()
    is_running = false
    -- Ranks that are new to the party have had no say in what the slots hold.
    for slot = 1, self.party:count_groups() > known_groups and SLOTS or 0 do
      self:drop(slot)
    end
  end, function()
    is_running = true
  end)
end

---@param arguments lk.CallArguments
---@return any ...
---@package
function Captured:call(arguments)
  local slot, is_ready, needs_no_gpu = self:choose(arguments.key)
  self.futile = (slot or is_ready or needs_no_gpu) and 0 or self.futile + 1
  if needs_no_gpu then
    return self.fn(table.unpack(arguments.list, 1, arguments.list.n))
  end
  self.calls, self.misses = self.calls + 1, slot and 0 or self.misses + 1
  self.credit = math.min(self.credit + (slot and CREDIT_FOR_REPLAY or CREDIT_FOR_ORDINARY_CALL), MOST_CREDIT)
  if slot then
    self.slots[slot].last_use, self.obstacle = self.calls, nil
    return self.slots[slot]:replay(arguments.inputs)
  elseif self.misses == MISSES_BEFORE_WARNING then
    self:warn_once("", "none of the last %d calls could be replayed: %s", self.misses,
      self.obstacle or "the arguments were new, on this rank or another")
  end
  local _ <close> = self:enter()
  return (is_ready and self.capture or self.run_warm_up)(self, arguments)
end

---@param fn function|table
---@return function
return function(fn)
  check.argument("capture", "its argument", fn, check.callable)
  local self = { fn = fn, party = core.party(), slots = {}, warm_ups = {}, warned = {} }
  self.history = counters.new_history()
  self.calls, self.misses, self.futile, self.credit = 0, 0, 0, MOST_CREDIT
  setmetatable(self, Captured)
  return core.entry(function(...)
    local context = not is_running and not groups.stand_in and core.capture_context()
    if not context then
      return fn(...)
    end
    return self:call(values.arguments(context, ...))
  end)
end
