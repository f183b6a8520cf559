--- Defines the schedules whose rates rise as well as fall. Each computes the rates from its position alone.
local check = require("lockstep.check")
local errors = require("lockstep.errors")
local per_group = require("lockstep.optim.per_group")
local read_settings = require("lockstep.settings")
local schedule = require("lockstep.optim.schedule")

---@class lk.lr_scheduler
local lr_scheduler = {}

local momentum_kind = per_group.kind(check.range("a number from 0 up to 1", 0, 1 - 1e-16))

local ONE_CYCLE = {
  { "max_lr", per_group.kind(check.non_negative), required = true },
  { "total_steps", check.positive_integer },
  { "epochs", check.positive_integer },
  { "steps_per_epoch", check.positive_integer },
  { "pct_start", check.probability, default = 0.3 },
  { "anneal_strategy", check.one_of("cos", "linear"), default = "cos" },
  { "cycle_momentum", check.boolean, default = true },
  { "base_momentum", momentum_kind, default = 0.85 },
  { "max_momentum", momentum_kind, default = 0.95 },
  { "div_factor", check.positive, default = 25 },
  { "final_div_factor", check.positive, default = 1e4 },
  { "three_phase", check.boolean, default = false },
}

--- Returns the value at the present step of something that goes from `first` to `peak`, with three phases back to
--- `first`, and then to `last`.
---@param self lk.Schedule
---@param first number
---@param peak number
---@param last number
---@return number
local function along_cycle(self, first, peak, last)
  local step, rise = math.min(self.last_epoch, self.total_steps), self.pct_start * self.total_steps - 1
  local steps, values, phase = { 0, rise, self.total_steps - 1 }, { first, peak, last }, 1
  if self.three_phase then
    steps, values = { 0, rise, 2 * rise, self.total_steps - 1 }, { first, peak, first, last }
  end
  while phase < #steps - 1 and step > steps[phase + 1] do
    phase = phase + 1
  end
  local length, from, to = steps[phase + 1] - steps[phase], values[phase], values[phase + 1]
  local done = length ~= 0 and (step - steps[phase]) / length or 1
  if self.anneal_strategy == "cos" then
    return to + (from - to) / 2 * (math.cos(math.pi * done) + 1)
  end
  return (to - from) * done + from
end

---@param self lk.Schedule
local function cycle_momentum(self)
  for i, group in ipairs(self.cycle_momentum and self.optimizer.param_groups or {}) do
    local most, least = per_group.value(self.max_momentum, i), per_group.value(self.base_momentum, i)
    if most and least then
      -- A line runs on past its end in the step after the last.
      local momentum = math.min(along_cycle(self, most, least, most), math.max(most, least))
      if group.betas then
        group.betas = { momentum, table.unpack(group.betas, 2) }
      else
        group.momentum = momentum
      end
    end
  end
end

---@type lk.Rule
local one_cycle = { name = "OneCycleLR", kinds = per_group.kinds_of(ONE_CYCLE), resume = cycle_momentum }
one_cycle.kinds.epochs, one_cycle.kinds.steps_per_epoch = nil, nil

---@param self lk.Schedule
function one_cycle.observe(self, ...)
  check.nothing("step", ...)
  if self.last_epoch >= self.total_steps then
    errors.raise("OneCycleLR", "its %d steps are over; total_steps counts batches, and not epochs", self.total_steps)
  end
end

---@param self lk.Schedule
function one_cycle.advance(self)
  for i, group in ipairs(self.optimizer.param_groups) do
    local peak = per_group.value(self.max_lr, i)
    if peak then
      local first = peak / self.div_factor
      group.lr = math.max(along_cycle(self, first, peak, first / self.final_div_factor), 0.0)
      group.initial_lr, self.base_lrs[i] = first, first
    end
  end
  cycle_momentum(self)
end

--- The rate rises from max_lr / div_factor to max_lr, and falls far below where it began. The momentum, or the first of
--- the betas, moves the other way. epochs and steps_per_epoch may stand for total_steps.
---@usage optim.lr_scheduler.OneCycleLR(optimizer, max_lr, total_steps, { epochs, steps_per_epoch, pct_start = 0.3,
---  anneal_strategy = "cos", cycle_momentum = true, base_momentum = 0.85, max_momentum = 0.95, div_factor = 25,
---  final_div_factor = 1e4, three_phase })
---@param optimizer lk.Optimizer
---@return lk.Schedule
function lr_scheduler.OneCycleLR(optimizer, ...)
  local name = one_cycle.name
  local given = read_settings(name, ONE_CYCLE, ...)
  if not given.total_steps and not (given.epochs and given.steps_per_epoch) then
    errors.raise(name, "give total_steps, or both epochs and steps_per_epoch")
  end
  given.total_steps = given.total_steps or given.epochs * given.steps_per_epoch
  per_group.check_lengths(name, check.argument(name, "the first argument", optimizer, schedule.optimizer_kind), given)
  for _, group in ipairs(given.cycle_momentum and optimizer.param_groups or {}) do
    if not group.betas and not group.momentum then
      errors.raise(name, "the optimizer has neither momentum nor betas; give cycle_momentum = false")
    end
  end
  return schedule.new(one_cycle, optimizer, given)
end

local WARM_RESTARTS = {
  { "T_0", check.positive_integer, required = true },
  { "T_mult", check.positive_integer, default = 1 },
  { "eta_min", check.non_negative, default = 0 },
}

--- Its position is `last_epoch` and a fraction.
---@type lk.Rule
local warm_restarts = {
  name = "CosineAnnealingWarmRestarts",
  kinds = per_group.kinds_of(WARM_RESTARTS),
  progress = { fraction = check.probability },
}

local epoch_kind = check.range("a number that is not negative", 0, 2 ^ 53)

---@param self lk.Schedule
function warm_restarts.observe(self, epoch)
  if epoch ~= nil then
    local whole = math.floor(check.argument("step", "the epoch", epoch, epoch_kind))
    self.last_epoch, self.fraction = whole - 1, epoch - whole
  end
end

---@param self lk.Schedule
function warm_restarts.advance(self)
  local position, length = self.last_epoch + self.fraction, self.T_0 + 0.0
  while self.T_mult > 1 and position >= length do
    position, length = position - length, length * self.T_mult
  end
  self.T_cur, self.T_i = position % length, length
  for i, group in ipairs(self.optimizer.param_groups) do
    group.lr = self.eta_min + (self.base_lrs[i] - self.eta_min) * (1 + math.cos(math.pi * self.T_cur / length)) / 2
  end
end

--- The rate falls along a cosine to eta_min in T_0 steps, and then starts again, for T_mult times as long.
--- `schedule:step(epoch)` goes to a position, which may have a fraction.
---@usage optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, T_0, { T_mult = 1, eta_min = 0 })
---@param optimizer lk.Optimizer
---@return lk.Schedule
function lr_scheduler.CosineAnnealingWarmRestarts(optimizer, ...)
  local fields = read_settings(warm_restarts.name, WARM_RESTARTS, ...)
  fields.fraction = 0
  return schedule.new(warm_restarts, optimizer, fields)
end

return errors.export(lr_scheduler)
