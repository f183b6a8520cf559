--- Learning-rate schedules, with PyTorch's names, defaults and arithmetic.
local check = require("lockstep.check")
local errors = require("lockstep.errors")
local lazy = require("lockstep.lazy")
local read_settings = require("lockstep.settings")
local schedule = require("lockstep.optim.schedule")

---@class lk.lr_scheduler
local lr_scheduler = {}

local milestones_kind = check.kind("a list of step counts", function(value)
  local accepted = check.list.accepts(value)
  for _, milestone in ipairs(accepted and value or {}) do
    accepted = accepted and check.count.accepts(milestone)
  end
  return accepted
end)

---@param rate_of fun(self: lk.Schedule, lr: number, group: integer): number
---@return fun(self: lk.Schedule)
local function for_each_group(rate_of)
  return function(self)
    for i, group in ipairs(self.optimizer.param_groups) do
      group.lr = rate_of(self, group.lr, i)
    end
  end
end

--- Makes a constructor, which takes the optimizer and then the settings, in order or by name in a last table.
---@param name string
---@param settings lk.Setting[]
---@param rate_of fun(self: lk.Schedule, lr: number, group: integer): number
---@return fun(optimizer: lk.Optimizer, ...: any): lk.Schedule
local function define(name, settings, rate_of)
  local rule = { name = name, kinds = {}, advance = for_each_group(rate_of) }
  for _, setting in ipairs(settings) do
    rule.kinds[setting[1]] = setting[2]
  end
  return function(optimizer, ...)
    return schedule.new(rule, optimizer, read_settings(name, settings, ...))
  end
end

local decay = { "gamma", check.non_negative, default = 0.1 }

--- Multiplies the rate by gamma every step_size steps.
---@usage optim.lr_scheduler.StepLR(optimizer, step_size, { gamma = 0.1 })
lr_scheduler.StepLR = define("StepLR", { { "step_size", check.positive_integer, required = true }, decay },
  function(self, lr)
    return self.last_epoch > 0 and self.last_epoch % self.step_size == 0 and lr * self.gamma or lr
  end)

--- Multiplies the rate by gamma at each milestone.
---@usage optim.lr_scheduler.MultiStepLR(optimizer, milestones, { gamma = 0.1 })
lr_scheduler.MultiStepLR = define("MultiStepLR", { { "milestones", milestones_kind, required = true }, decay },
  function(self, lr)
    local times = 0
    for _, milestone in ipairs(self.milestones) do
      times = times + (milestone == self.last_epoch and 1 or 0)
    end
    return lr * self.gamma ^ times
  end)

--- Multiplies the rate by gamma at every step.
---@usage optim.lr_scheduler.ExponentialLR(optimizer, gamma)
lr_scheduler.ExponentialLR = define("ExponentialLR", { { "gamma", check.non_negative, required = true } },
  function(self, lr)
    return self.last_epoch > 0 and lr * self.gamma or lr
  end)

local factor_kind = check.range("a number above 0 and at most 1", 1e-308, 1)

--- Scales the rate for the first total_iters steps.
---@usage optim.lr_scheduler.ConstantLR(optimizer, { factor = 1 / 3, total_iters = 5 })
lr_scheduler.ConstantLR = define("ConstantLR",
  { { "factor", factor_kind, default = 1 / 3 }, { "total_iters", check.positive_integer, default = 5 } },
  function(self, lr)
    return lr * (self.last_epoch == 0 and self.factor or self.last_epoch == self.total_iters and 1 / self.factor or 1)
  end)

--- Scales the rate by a factor that moves in a line: a warm-up, or a decay.
---@usage optim.lr_scheduler.LinearLR(optimizer, { start_factor = 1 / 3, end_factor = 1, total_iters = 5 })
lr_scheduler.LinearLR = define("LinearLR",
  {
    { "start_factor", factor_kind, default = 1 / 3 },
    { "end_factor", check.probability, default = 1 },
    { "total_iters", check.count, default = 5 },
  },
  function(self, lr)
    local step, rise = self.last_epoch, self.end_factor - self.start_factor
    if step == 0 or step > self.total_iters then
      return step == 0 and lr * self.start_factor or lr
    end
    -- Rounding can take the last rate of a decay just below 0, which an optimizer would refuse.
    return math.max(lr * (1 + rise / (self.total_iters * self.start_factor + (step - 1) * rise)), 0.0)
  end)

--- The rate falls along a cosine to eta_min in T_max steps, and then rises again.
---@usage optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max, { eta_min = 0 })
lr_scheduler.CosineAnnealingLR = define("CosineAnnealingLR",
  { { "T_max", check.positive_integer, required = true }, { "eta_min", check.non_negative, default = 0 } },
  function(self, lr, group)
    local step, length, least = self.last_epoch, self.T_max, self.eta_min
    if step == 0 then
      return lr
    elseif (step - 1 - length) % (2 * length) == 0 then
      return lr + (self.base_lrs[group] - least) * (1 - math.cos(math.pi / length)) / 2
    end
    local ratio = (1 + math.cos(math.pi * step / length)) / (1 + math.cos(math.pi * (step - 1) / length))
    return ratio * (lr - least) + least
  end)

--- A group that was added after a list of functions was given has none, and keeps its rate, as in PyTorch.
local scale_base_rates = for_each_group(function(self, lr, group)
  local lr_lambda = self.lr_lambdas[group] or self.lr_lambda
  if not lr_lambda then
    return lr
  end
  local factor = lr_lambda(self.last_epoch)
  return self.base_lrs[group] * check.argument(self.rule.name, "the function's result", factor, check.non_negative)
end)

--- The rate is the initial one times lr_lambda(steps so far), which counts from 0.
---@usage optim.lr_scheduler.LambdaLR(optimizer, lr_lambda)
---@param optimizer lk.Optimizer
---@param ... any lr_lambda: one function for all groups, or a list with one for each
---@return lk.Schedule
function lr_scheduler.LambdaLR(optimizer, ...)
  local name = "LambdaLR"
  local given = read_settings(name, { { "lr_lambda", check.anything } }, ...).lr_lambda
  local functions, groups = {}, type(optimizer) == "table" and optimizer.param_groups or {}
  for i = 1, #groups do
    functions[i] = check.argument(name, "lr_lambda", type(given) == "table" and given[i] or given, check.func)
  end
  if type(given) == "table" and #given > #groups then
    errors.raise(name, "there are %d functions, but the optimizer has %d groups", #given, #groups)
  end
  return schedule.new({ name = name, kinds = {}, advance = scale_base_rates }, optimizer,
    { lr_lambdas = functions, lr_lambda = type(given) == "function" and given or nil })
end

--- Rises in a line to the initial rate, then falls along a cosine to end_factor times that, and stays there. Its
--- lengths are no part of its state, so a resumed run may be a longer one.
---@usage optim.lr_scheduler.WarmupCosineLR(optimizer, total_steps, { warmup_steps = 0, end_factor = 0 })
---@param optimizer lk.Optimizer
---@param total_steps integer with the warm-up
---@param options? { warmup_steps?: integer, end_factor?: number }
---@return lk.Schedule
function lr_scheduler.WarmupCosineLR(optimizer, total_steps, options)
  local name = "WarmupCosineLR"
  local given = check.options(name, options, { warmup_steps = check.count, end_factor = check.probability })
  local warmup, last = given.warmup_steps or 0, given.end_factor or 0
  local length = math.max(check.argument(name, "total_steps", total_steps, check.count) - warmup, 1)
  local function factor(step)
    if step < warmup then
      return (step + 1) / warmup
    end
    return last + (1 - last) * (1 + math.cos(math.pi * math.min((step - warmup) / length, 1))) / 2
  end
  -- A group that is added during the warm-up joins it, and so never passes its own rate. A later one falls from that.
  local function adopt(self, group)
    local now = factor(self.last_epoch)
    self.scales[group] = self.last_epoch >= warmup and now > 0 and 1 / now or 1
    self.curve_lrs[group] = now > 0 and self.curve_lrs[group] or 0
  end
  return schedule.new({ name = name, kinds = {}, factor = factor, adopt = adopt }, optimizer, {})
end

---@param name string
---@param schedules any
---@param optimizer? lk.Optimizer
---@return lk.Schedule[]
local function check_parts(name, schedules, optimizer)
  local parts = {}
  for i = 1, math.max(#check.argument(name, "the schedules", schedules, check.list), 1) do
    parts[i] = check.argument(name, ("entry %d of the schedules"):format(i), schedules[i], schedule.kind)
    if parts[i].optimizer ~= (optimizer or parts[1].optimizer) then
      errors.raise(name, "schedule %d belongs to another optimizer", i)
    elseif parts[i].rule.stands_alone then
      errors.raise(name, "a %s cannot be a part, since its step takes a metric; step it separately", parts[i].rule.name)
    end
  end
  return parts
end

---@param self lk.Schedule
local function advance_current_part(self)
  local current, began = 1, 0
  for i, milestone in ipairs(self.milestones) do
    if milestone <= self.last_epoch then
      current, began = i + 1, milestone
    end
  end
  if began == self.last_epoch then
    schedule.reset_rates(self)
    schedule.restart(self.parts[current])
  else
    self.parts[current]:step()
  end
end

--- One schedule after another. At each milestone the next begins, from the initial rates.
---@usage optim.lr_scheduler.SequentialLR(optimizer, schedulers, milestones)
---@param optimizer lk.Optimizer
---@param ... any schedulers and milestones, in order or in a last table
---@return lk.Schedule
function lr_scheduler.SequentialLR(optimizer, ...)
  local name = "SequentialLR"
  local given = read_settings(name, { { "schedulers", check.list }, { "milestones", check.anything } }, ...)
  local parts = check_parts(name, given.schedulers, optimizer)
  local between = check.kind(("a rising list of step counts, %d for these schedules"):format(#parts - 1), function(list)
    local accepted = milestones_kind.accepts(list) and #list == #parts - 1
    for i = 2, #parts - 1 do
      accepted = accepted and list[i - 1] <= list[i]
    end
    return accepted
  end)
  return schedule.new({ name = name, kinds = { milestones = between }, advance = advance_current_part }, optimizer,
    { parts = parts, milestones = given.milestones or {} })
end

---@param self lk.Schedule
local function advance_all_parts(self)
  if self.last_epoch == 0 then
    schedule.reset_rates(self)
  end
  for _, part in ipairs(self.parts) do
    part.is_chained = true;
    (self.last_epoch == 0 and schedule.restart or part.step)(part)
  end
end

--- Several schedules at once, whose factors multiply.
---@usage optim.lr_scheduler.ChainedScheduler(schedules)
---@param schedules lk.Schedule[]
---@return lk.Schedule
function lr_scheduler.ChainedScheduler(schedules, ...)
  local name = "ChainedScheduler"
  check.nothing(name, ...)
  local parts = check_parts(name, schedules)
  return schedule.new({ name = name, kinds = {}, advance = advance_all_parts }, parts[1].optimizer, { parts = parts })
end

return lazy.extend(errors.export(lr_scheduler), {
  ["lockstep.optim.cycles"] = "CosineAnnealingWarmRestarts OneCycleLR",
  ["lockstep.optim.plateau"] = "ReduceLROnPlateau",
})
