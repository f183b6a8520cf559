--- Defines ReduceLROnPlateau. Ranks that each judged their own loss would lower the rate at different steps, so all
--- judge the mean of their values.
local check = require("lockstep.check")
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local groups = require("lockstep.dist.groups")
local objects = require("lockstep.dist.objects")
local per_group = require("lockstep.optim.per_group")
local read_settings = require("lockstep.settings")
local schedule = require("lockstep.optim.schedule")

local NAME = "ReduceLROnPlateau"

local SETTINGS = {
  { "mode", check.one_of("min", "max"), default = "min" },
  { "factor", check.range("a number from 0 up to 1", 0, 1 - 1e-16), default = 0.1 },
  { "patience", check.count, default = 10 },
  { "threshold", check.non_negative, default = 1e-4 },
  { "threshold_mode", check.one_of("rel", "abs"), default = "rel" },
  { "cooldown", check.count, default = 0 },
  { "min_lr", per_group.kind(check.non_negative), default = 0 },
  { "eps", check.non_negative, default = 1e-8 },
}

--- `reductions` lists the steps that lowered a rate, from which the rates can be computed again under new settings.
---@type lk.Rule
local rule = {
  name = NAME,
  kinds = per_group.kinds_of(SETTINGS),
  progress = {
    best = check.range("a number", -math.huge, math.huge),
    num_bad_epochs = check.count,
    cooldown_counter = check.count,
    reductions = check.list,
  },
  stands_alone = true,
}

local metric_kind = check.kind("a number or a tensor of one element, such as a validation loss", function(value)
  return type(value) == "number" or core.is_tensor(value) and value:numel() == 1 and value.dtype ~= "bool"
end)

--- Every rank adds the same values in the same order. Equal values give exactly that value.
---@param value number
---@param group lk.Group
---@return number
local function mean_over_ranks(value, group)
  local values = group:size() > 1 and objects.exchange(NAME, value, group, NAME) or { value }
  local sum, are_equal = 0.0, true
  for _, each in ipairs(values) do
    sum, are_equal = sum + each, are_equal and each == values[1]
  end
  return are_equal and values[1] or sum / #values
end

---@param self lk.Schedule
---@param metric number
---@return boolean
local function is_better(self, metric)
  local sign = self.mode == "min" and -1 or 1
  local bar = self.threshold_mode == "rel" and self.best * (1 + sign * self.threshold) or
    self.best + sign * self.threshold
  return sign * metric > sign * bar
end

---@param self lk.Schedule
---@param i integer
---@return number? rate nil if the group's rate cannot fall any further
local function lowered_rate(self, i)
  local rate = self.optimizer.param_groups[i].lr
  local lowered = math.max(rate * self.factor, per_group.value(self.min_lr, i) or 0)
  return rate - lowered > self.eps and lowered or nil
end

---@param self lk.Schedule
---@param metric any
function rule.observe(self, metric, ...)
  check.nothing("step", ...)
  check.argument(NAME, "the argument of step", metric, metric_kind)
  metric = mean_over_ranks(core.is_tensor(metric) and metric:item() or metric, groups.or_world(self.group))
  if is_better(self, metric) then
    self.best, self.num_bad_epochs = metric, 0
  else
    self.num_bad_epochs = self.num_bad_epochs + 1
  end
  if self.cooldown_counter > 0 then
    self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
  end
  if self.num_bad_epochs > self.patience then
    self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
    local place = #self.reductions + 1
    for i = 1, #self.optimizer.param_groups do
      self.reductions[place] = self.reductions[place] or lowered_rate(self, i) and self.last_epoch + 1
    end
  end
end

---@param self lk.Schedule
function rule.advance(self)
  for _, step in ipairs(self.reductions) do
    for i, group in ipairs(step == self.last_epoch and self.optimizer.param_groups or {}) do
      group.lr = lowered_rate(self, i) or group.lr
    end
  end
end

---@class lk.lr_scheduler
local lr_scheduler = {}

--- Multiplies the rate by factor when a metric has not improved for more than `patience` steps. Every rank of the group
--- calls `schedule:step(metric)` with its own value, and all judge the mean.
---@usage optim.lr_scheduler.ReduceLROnPlateau(optimizer, { mode = "min", factor = 0.1, patience = 10, threshold = 1e-4,
---  threshold_mode = "rel", cooldown = 0, min_lr = 0, eps = 1e-8, group })
---@param optimizer lk.Optimizer
---@return lk.Schedule
function lr_scheduler.ReduceLROnPlateau(optimizer, ...)
  local settings = { table.unpack(SETTINGS) }
  settings[#settings + 1] = { "group", groups.kind }
  local fields = read_settings(NAME, settings, ...)
  per_group.check_lengths(NAME, optimizer, { min_lr = fields.min_lr })
  fields.best = fields.mode == "min" and math.huge or -math.huge
  fields.num_bad_epochs, fields.cooldown_counter, fields.reductions = 0, 0, {}
  return schedule.new(rule, optimizer, fields)
end

return errors.export(lr_scheduler)
