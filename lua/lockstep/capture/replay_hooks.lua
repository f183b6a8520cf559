--- Replay hooks say what the replays of one capture must do in Lua besides launching the graph, and when they may.
local core = require("lockstep.core")
local current = require("lockstep.capture.current")
local defer = require("lockstep.defer")
local errors = require("lockstep.errors")
local stepped = require("lockstep.optim.stepped")

---@class lk.ReplayHooks
---@field package actions function[] kept alive for core, which calls them
---@field package conditions { holds: (fun(): boolean), otherwise: string }[]
---@field package optimizers lk.Optimizer[] one for each step
---@field package rounds table<any, integer> by owner, what `count` has counted
local ReplayHooks = {}
ReplayHooks.__index = ReplayHooks

--- Each replay calls the action, in its place among the step's optimizer steps and reductions.
---@param action fun()
function ReplayHooks:on_replay(action)
  self.actions[#self.actions + 1] = action
  core.on_replay(action)
end

--- No call is replayed unless this holds before it.
---@param otherwise string what has happened if it does not
---@param holds fun(): boolean
function ReplayHooks:assume(otherwise, holds)
  self.conditions[#self.conditions + 1] = { holds = holds, otherwise = otherwise }
end

--- Calls the action now, and in each replay. It must queue no work on a GPU.
---@param action fun()
function ReplayHooks:always(action)
  self:on_replay(action)
  local _ <close> = defer(function()
    current.replay_hooks = self
  end)
  current.replay_hooks = nil
  action()
end

--- How often this was called for the owner earlier in the step.
---@param owner any
---@return integer
function ReplayHooks:count(owner)
  local earlier = self.rounds[owner] or 0
  self.rounds[owner] = earlier + 1
  return earlier
end

---@param optimizer lk.Optimizer
function ReplayHooks:note_step(optimizer)
  self.optimizers[#self.optimizers + 1] = optimizer
end

---@return string? why a call cannot be replayed now
function ReplayHooks:obstacle()
  for _, condition in ipairs(self.conditions) do
    if not condition.holds() then
      return condition.otherwise
    end
  end
  return nil
end

--- After the launch, since a prompt may pause the script here.
function ReplayHooks:finish_replay()
  for _, optimizer in ipairs(self.optimizers) do
    stepped.note(optimizer)
  end
end

--- Until the result is closed, only an action of `always` can change the group's settings. Comparing them afterwards
--- would miss the assignment of a value that one already had. A setting that the script reads is frozen into the graph.
---@param group table
---@return table closer
local function lock_settings(group)
  local settings = {}
  local lock = {
    __index = function(_, key)
      local value = settings[key]
      if current.replay_hooks and not errors.is_in_library(debug.getinfo(2, "S").source) then
        current.replay_hooks:assume(("an optimizer's %s, which it reads, had changed"):format(key), function()
          return group[key] == value
        end)
      end
      return value
    end,
    __newindex = core.entry(function(_, key, value)
      if current.replay_hooks then
        errors.raise("capture", "a captured function cannot set an optimizer's %s, since a replay runs no Lua; set it "
          .. "before the call, or step a schedule", key)
      end
      settings[key] = value
    end),
  }
  return defer(function()
    setmetatable(group, nil)
    for key, value in next, settings do
      group[key] = value
    end
  end, function()
    for key, value in next, group do
      if key ~= "params" then
        settings[key] = value
        group[key] = nil
      end
    end
    setmetatable(group, lock)
  end)
end

--- Makes these the current replay hooks until the result is closed.
---@return table closer
function ReplayHooks:open()
  local locks = {}
  return defer(function()
    current.replay_hooks = nil
    for _, lock in ipairs(locks) do
      local _ <close> = lock
    end
  end, function()
    for _, optimizer in ipairs(stepped.since(0)) do
      for _, group in ipairs(optimizer.param_groups) do
        locks[#locks + 1] = false -- its place must exist before the lock does
        locks[#locks] = type(group) == "table" and not getmetatable(group) and lock_settings(group)
      end
    end
    current.replay_hooks = self
  end)
end

---@return lk.ReplayHooks
return function()
  return setmetatable({ actions = {}, conditions = {}, optimizers = {}, rounds = {} }, ReplayHooks)
end
