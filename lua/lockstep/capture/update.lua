--- Follows a number that the script has read into a slot, to learn whether that was only to update it.
---
--- Lua evaluates `n = n + operand` in unnamed slots, which it uses as a stack. It reads n into the top one, works out
--- the operand above that, replaces n with the sum, and assigns the sum. Any other use shows as an instruction that
--- does not fit: a test changes no slot, a function or a metamethod that is given the number changes a lower one or is
--- seen to be called, and a local gives the slot a name.
local core = require("lockstep.core")

local update = {}

---@class lk.Update
---@field package slot integer
---@field package thread thread?
---@field package fn function
---@field package depth integer of the frame
---@field package slots lk.Packed as they were before the frame's latest instruction
---@field package has_called boolean? since then
---@field package has_left boolean? whether another of the script's frames has run since then
---@field package result number? of the latest instruction, if that changed the number
---@field package is_assigned boolean?
local Update = {}
Update.__index = Update

---@param thread thread
---@return lk.Packed
local function slots_of(thread)
  local slots = { n = 0 }
  while debug.getlocal(thread, 0, slots.n + 1) do
    slots.n = slots.n + 1
    slots[slots.n] = select(2, debug.getlocal(thread, 0, slots.n))
  end
  return slots
end

---@param thread thread
---@package
function Update:begin(thread)
  self.thread, self.fn, self.depth = thread, debug.getinfo(thread, 0, "f").func, 0
  while debug.getinfo(thread, self.depth + 1, "") do
    self.depth = self.depth + 1
  end
  -- The higher slots are free. An operand that is already there from earlier would arrive unseen.
  self.slots = slots_of(thread)
  for slot = self.slot + 1, self.slots.n do
    debug.setlocal(thread, 0, slot, nil)
    self.slots[slot] = nil
  end
end

---@param thread thread
---@return boolean
---@package
function Update:is_own_frame(thread)
  return thread == self.thread and debug.getinfo(thread, 0, "f").func == self.fn
    and debug.getinfo(thread, self.depth, "") ~= nil and not debug.getinfo(thread, self.depth + 1, "")
end

--- The variable has been given a value. Returns whether that is the result of this update.
---@param value any
---@return boolean
function Update:accept(value)
  self.is_assigned = self.result ~= nil and core.same_value(value, self.result)
  return self.is_assigned
end

--- Call this before each of the script's instructions, starting with the one after the read.
---@param thread thread
---@param has_called boolean whether any function has been called since the last one
---@param assigns_by_call boolean whether the assignment goes through a stand-in
---@return "counted"|"used"|nil verdict nil until it is known
function Update:follow(thread, has_called, assigns_by_call)
  if self.thread and not self:is_own_frame(thread) then
    self.has_called, self.has_left = true, true
    return nil
  end
  has_called = has_called or self.has_called == true
  if self.is_assigned then
    return (self.has_left or has_called and not assigns_by_call) and "used" or "counted"
  end
  -- In a function that was stripped, even the locals have no names.
  if debug.getlocal(thread, 0, self.slot) ~= "(temporary)" or debug.getinfo(thread, 0, "l").currentline < 0 then
    return "used"
  elseif not self.thread then
    return self:begin(thread)
  end
  local slots, lowest = slots_of(thread), 1
  while lowest <= slots.n and core.same_value(slots[lowest], self.slots[lowest]) do
    lowest = lowest + 1
  end
  local is_result = lowest == self.slot
  if lowest > slots.n or lowest < self.slot or is_result and (has_called or type(slots[lowest]) ~= "number") then
    return "used"
  end
  self.slots, self.result, self.has_called, self.has_left = slots, is_result and slots[lowest] or nil, false, false
  return nil
end

---@param slot integer
---@return lk.Update
function update.new(slot)
  return setmetatable({ slot = slot }, Update)
end

return update
