--- What the learning-rate schedules share. As in PyTorch, most compute each rate from the group's current one, so
--- several may act on one optimizer.
local check = require("lockstep.check")
local current = require("lockstep.capture.current")
local errors = require("lockstep.errors")
local stepped = require("lockstep.optim.stepped")

local schedule = {}

--- A kind of schedule.
---@class lk.Rule
---@field name string
---@field kinds table<string, lk.Kind> the settings, which are part of its state
---@field advance fun(self: lk.Schedule) sets the groups' rates for `last_epoch`

---@class lk.Schedule
---@field optimizer lk.Optimizer
---@field last_epoch integer steps so far
---@field base_lrs number[]
---@field rule lk.Rule
---@field parts lk.Schedule[] the schedules that this one combines
---@field last_lr number[]
---@field [string] any its settings
local Schedule = { __name = "lockstep.Schedule" }
Schedule.__index = Schedule

schedule.kind = check.kind("a schedule", function(value)
  return getmetatable(value) == Schedule
end)

local self_kind = check.kind("a schedule (a method is called with a colon)", schedule.kind.accepts)

local optimizer_kind = check.kind("an optimizer", function(value)
  return type(value) == "table" and type(value.param_groups) == "table"
end)

---@param list any[]
---@return any[]
local function copy_of(list)
  return table.move(list, 1, #list, 1, {})
end

---@param self lk.Schedule
---@return number[]
local function current_rates(self)
  local rates = {}
  for i, group in ipairs(self.optimizer.param_groups) do
    rates[i] = group.lr
  end
  return rates
end

--- Moves to the next rate. It comes after the optimizer's step.
function Schedule:step(...)
  check.nothing("step", ...)
  if #check.argument("step", "self", self, self_kind).optimizer.param_groups ~= #self.base_lrs then
    errors.raise(self.rule.name, "the optimizer has %d groups, but had %d when the schedule was made",
      #self.optimizer.param_groups, #self.base_lrs)
  end
  if current.recorder then
    return current.recorder:always(function()
      self:step()
    end)
  end
  self.last_epoch = self.last_epoch + 1
  self.rule.advance(self)
  self.last_lr = current_rates(self)
end

--- Each group's rate after the latest step.
---@return number[]
function Schedule:get_last_lr()
  local rates = check.argument("get_last_lr", "self", self, self_kind).last_lr
  if current.recorder then
    current.recorder:assume("a schedule's rate, which it reads, had changed", function()
      return self.last_lr == rates
    end)
  end
  return copy_of(rates)
end

--- Functions are no part of it.
---@return table
function Schedule:state_dict()
  local state = {
    schedule = check.argument("state_dict", "self", self, self_kind).rule.name,
    last_epoch = self.last_epoch,
    base_lrs = copy_of(self.base_lrs),
    lrs = current_rates(self),
    parts = {},
  }
  for key in next, self.rule.kinds do
    state[key] = type(self[key]) == "table" and copy_of(self[key]) or self[key]
  end
  for i, part in ipairs(self.parts) do
    state.parts[i] = part:state_dict()
  end
  return state
end

---@param self lk.Schedule
---@param state any
local function check_state(self, state)
  local name = "load_state_dict"
  if check.argument(name, "the state", state, check.table).schedule ~= self.rule.name then
    errors.raise(name, "the state is that of %s, not of a %s",
      type(state.schedule) == "string" and "a " .. state.schedule or "something else", self.rule.name)
  end
  check.argument(name, "last_epoch", state.last_epoch, check.count)
  for key, kind in next, self.rule.kinds do
    check.argument(name, key, state[key], kind)
  end
  for _, key in ipairs({ "base_lrs", "lrs" }) do
    if #check.argument(name, key, state[key], check.list) ~= #self.base_lrs then
      errors.raise(name, "the state has %d groups, but the optimizer has %d", #state[key], #self.base_lrs)
    end
    for _, rate in ipairs(state[key]) do
      check.argument(name, "a rate", rate, check.non_negative)
    end
  end
  if #check.argument(name, "parts", state.parts, check.list) ~= #self.parts then
    errors.raise(name, "the state combines %d schedules, but this combines %d", #state.parts, #self.parts)
  end
  for i, part in ipairs(self.parts) do
    check_state(part, state.parts[i])
  end
end

--- Also sets the optimizer's rates. On an error, nothing has changed.
---@param state table
function Schedule:load_state_dict(state)
  check_state(check.argument("load_state_dict", "self", self, self_kind), state)
  for i, part in ipairs(self.parts) do
    part:load_state_dict(state.parts[i])
  end
  for key in next, self.rule.kinds do
    self[key] = type(state[key]) == "table" and copy_of(state[key]) or state[key]
  end
  self.last_epoch, self.base_lrs, self.last_lr = state.last_epoch, copy_of(state.base_lrs), copy_of(state.lrs)
  for i, rate in ipairs(state.lrs) do
    self.optimizer.param_groups[i].lr = rate
  end
end

errors.export(Schedule)

--- Takes step 0 again, from the rates that the groups now have.
---@param self lk.Schedule
function schedule.restart(self)
  self.last_epoch = -1
  self:step()
end

---@param self lk.Schedule
function schedule.reset_rates(self)
  for i, group in ipairs(self.optimizer.param_groups) do
    group.lr = self.base_lrs[i]
  end
end

---@param rule lk.Rule
---@param optimizer lk.Optimizer
---@param fields table its settings, and anything else that the rule needs
---@return lk.Schedule
function schedule.new(rule, optimizer, fields)
  check.argument(rule.name, "the first argument", optimizer, optimizer_kind)
  if current.recorder then
    errors.raise(rule.name, "a captured function cannot make a schedule; make it before the first call")
  end
  for key, kind in next, rule.kinds do
    check.argument(rule.name, key, fields[key], kind)
  end
  fields.rule, fields.optimizer, fields.base_lrs, fields.parts = rule, optimizer, {}, fields.parts or {}
  for i, group in ipairs(optimizer.param_groups) do
    group.initial_lr = group.initial_lr or group.lr
    fields.base_lrs[i] = group.initial_lr
  end
  schedule.restart(setmetatable(fields, Schedule))
  stepped.schedules[optimizer] = stepped.schedules[optimizer] or {}
  table.insert(stepped.schedules[optimizer], fields)
  return fields
end

return schedule
