--- What the optimizers share: groups of parameters, their settings, and their state. core/optim does the steps.
local check = require("lockstep.check")
local core = require("lockstep.core")
local current = require("lockstep.capture.current")
local errors = require("lockstep.errors")
local registry = require("lockstep.nn.registry")
local stepped = require("lockstep.optim.stepped")

---@class lk.Algorithm
---@field name string
---@field kinds table<string, lk.Kind>
---@field defaults table<string, any>
---@field moments string[] PyTorch's names for its state
---@field validate? fun(group: table): string?
---@field step fun(fused: lk.FusedOptimizer, group: table)

---@class lk.Optimizer
---@field param_groups table[] each has `params` and the settings, which may be changed between steps
---@field package algorithm lk.Algorithm
---@field package defaults table<string, any>
---@field package fused lk.FusedOptimizer[]
---@field package sizes integer[] how many parameters each of those has
local Optimizer = { __name = "lockstep.Optimizer" }
Optimizer.__index = Optimizer

local optimizer_kind = check.kind("an optimizer (a method is called with a colon)", function(value)
  return getmetatable(value) == Optimizer
end)

--- A setting written here would never reach a step.
function Optimizer:__newindex(key, value)
  if self.algorithm.kinds[key] then
    errors.raise(self.algorithm.name, "%s belongs to a group: set opt.param_groups[1].%s", key, key)
  end
  rawset(self, key, value)
end

---@param value any
---@return any
local function copy_of(value)
  return type(value) == "table" and table.move(value, 1, #value, 1, {}) or value
end

---@param algorithm lk.Algorithm
---@param group table
local function check_settings(algorithm, group)
  for key, kind in next, algorithm.kinds do
    check.argument(algorithm.name, key, group[key], kind)
  end
  local problem = algorithm.validate and algorithm.validate(group)
  if problem then
    errors.raise(algorithm.name, "%s", problem)
  end
end

--- Adds parameters with settings of their own: { params = {...}, lr = 0.1 }.
---@param given table
function Optimizer:add_param_group(given)
  local algorithm = check.argument("add_param_group", "self", self, optimizer_kind).algorithm
  local kinds = { params = check.anything, name = check.string }
  for key, kind in next, algorithm.kinds do
    kinds[key] = kind
  end
  check.options(algorithm.name, check.argument(algorithm.name, "a group", given, check.table), kinds)
  local params = core.is_tensor(given.params) and { given.params } or given.params
  local group = { params = copy_of(check.argument(algorithm.name, "params", params, check.list)), name = given.name }
  for key, default in next, self.defaults do
    group[key] = given[key] ~= false and copy_of(given[key] or default)
  end
  check_settings(algorithm, group)

  local fused, listed = core.optimizer(algorithm.name, group.params), {}
  for _, earlier in ipairs(self.param_groups) do
    for _, parameter in ipairs(earlier.params) do
      listed[parameter] = true
    end
  end
  for i, parameter in ipairs(group.params) do
    if listed[parameter] then
      errors.raise(algorithm.name, "parameter %d is listed twice, so each step would update it twice", i)
    end
    listed[parameter] = true
  end
  self.param_groups[#self.param_groups + 1], self.fused[#self.fused + 1] = group, fused
  self.sizes[#self.sizes + 1] = #group.params
  registry.note_new_parameters()
end

---@param self lk.Optimizer
local function step_groups(self)
  for i, fused in ipairs(self.fused) do
    self.algorithm.step(fused, self.param_groups[i])
  end
end

--- A replay takes the settings as they are then. Whether there is a momentum decides what the kernel is given.
---@param self lk.Optimizer
---@param recorder lk.Recorder
local function record_step(self, recorder)
  local fused, count, otherwise = self.fused, #self.fused, "an optimizer's groups or state had been replaced"
  recorder:assume(otherwise, function()
    return self.fused == fused and #fused == count and #self.param_groups == count
  end)
  for i, group in ipairs(self.param_groups) do
    local lacks_momentum = group.momentum == 0
    recorder:assume(otherwise, function()
      return self.param_groups[i] == group and #group.params == self.sizes[i]
        and (group.momentum == 0) == lacks_momentum and pcall(check_settings, self.algorithm, group)
    end)
  end
  recorder:on_replay(function()
    step_groups(self)
  end)
  recorder:note_step(self)
end

--- Updates every parameter that has a gradient. If any group cannot step, none does.
function Optimizer:step(...)
  check.nothing("step", ...)
  local algorithm = check.argument("step", "self", self, optimizer_kind).algorithm
  for i = 1, math.max(#self.fused, #self.param_groups) do
    local group = self.param_groups[i]
    if not group or #group.params ~= self.sizes[i] then
      errors.raise("step", "the parameters of group %d were changed by hand; use opt:add_param_group", i)
    end
    check_settings(algorithm, group)
    if self.fused[i]:check() then
      for model in next, stepped.wrapped_models do
        model:check_step(group.params)
      end
    end
  end
  if current.recorder then
    record_step(self, current.recorder)
  end
  step_groups(self)
  stepped.note(self)
end

--- Makes every gradient nil.
function Optimizer:zero_grad(...)
  check.nothing("zero_grad", ...)
  for _, fused in ipairs(check.argument("zero_grad", "self", self, optimizer_kind).fused) do
    fused:zero_grad()
  end
end

--- A copy of the settings and state. `state` has an entry for each parameter, in order, and a group's `params`
--- holds places in it.
---@return { state: table[], param_groups: table[] }
function Optimizer:state_dict()
  local algorithm = check.argument("state_dict", "self", self, optimizer_kind).algorithm
  local saved = { state = {}, param_groups = {} }
  for i, group in ipairs(self.param_groups) do
    local settings = { params = {}, name = group.name, initial_lr = group.initial_lr }
    for key in next, algorithm.kinds do
      settings[key] = copy_of(group[key])
    end
    for place = 1, #group.params do
      local steps, moments = self.fused[i]:get_state(place)
      local entry = { step = steps } ---@type table<string, any>
      for j, name in ipairs(algorithm.moments) do
        entry[name] = moments[j] or nil
      end
      saved.state[#saved.state + 1] = entry
      settings.params[place] = #saved.state
    end
    saved.param_groups[i] = settings
  end
  return saved
end

--- A fused optimizer for the group, holding the saved state.
---@param algorithm lk.Algorithm
---@param group table
---@param settings table
---@param state table[]
---@return lk.FusedOptimizer
local function restored(algorithm, group, settings, state)
  local name = "load_state_dict"
  check_settings(algorithm, check.argument(name, "a saved group", settings, check.table))
  if #check.argument(name, "params", settings.params, check.table) ~= #group.params then
    errors.raise(name, "a saved group has %d parameters, but the optimizer's has %d", #settings.params, #group.params)
  end
  local fused = core.optimizer(algorithm.name, group.params)
  for place, saved_place in ipairs(settings.params) do
    local entry = check.argument(name, ("state[%s]"):format(saved_place), state[saved_place], check.table)
    fused:set_state(place, entry.step, entry[algorithm.moments[1]], entry[algorithm.moments[2]])
  end
  return fused
end

--- On an error, nothing has changed.
---@param saved { state: table[], param_groups: table[] }
function Optimizer:load_state_dict(saved)
  local name = "load_state_dict"
  local algorithm = check.argument(name, "self", self, optimizer_kind).algorithm
  check.argument(name, "state", check.argument(name, "its argument", saved, check.table).state, check.table)
  if #check.argument(name, "param_groups", saved.param_groups, check.table) ~= #self.param_groups then
    errors.raise(name, "the state has %d groups, but the optimizer has %d", #saved.param_groups, #self.param_groups)
  end
  local fused = {}
  for i, group in ipairs(self.param_groups) do
    fused[i] = restored(algorithm, group, saved.param_groups[i], saved.state)
  end
  self.fused = fused
  for i, group in ipairs(self.param_groups) do
    group.initial_lr = saved.param_groups[i].initial_lr or group.initial_lr
    for key in next, algorithm.kinds do
      group[key] = copy_of(saved.param_groups[i][key])
    end
  end
end

--- For a checkpoint that fails to load. Loading replaces the moments rather than writing to them, so they need no copy.
---@return fun() undo
function Optimizer:__undoer()
  local fused, settings = self.fused, {}
  for i, group in ipairs(self.param_groups) do
    settings[i] = { initial_lr = group.initial_lr }
    for key in next, self.algorithm.kinds do
      settings[i][key] = group[key]
    end
  end
  return function()
    self.fused = fused
    for i, group in ipairs(self.param_groups) do
      group.initial_lr = settings[i].initial_lr
      for key in next, self.algorithm.kinds do
        group[key] = settings[i][key]
      end
    end
  end
end

errors.export(Optimizer)

--- Makes the constructor of an optimizer, which takes a list of parameters or of groups.
---@param algorithm lk.Algorithm
---@return fun(parameters: table, options?: table): lk.Optimizer
return function(algorithm)
  return function(parameters, options)
    local given, defaults = check.options(algorithm.name, options, algorithm.kinds), {}
    for key, default in next, algorithm.defaults do
      defaults[key] = given[key] or default
    end
    if type(parameters) ~= "table" or getmetatable(parameters) or #parameters == 0 then
      errors.raise(algorithm.name, "expected a list of parameters, such as model:parameters(), got %s",
        type(parameters) == "table" and next(parameters) == nil and "an empty list" or errors.describe(parameters))
    end
    check.argument(algorithm.name, "the parameters", parameters, check.list)
    local fields = { algorithm = algorithm, defaults = defaults, param_groups = {}, fused = {}, sizes = {} }
    local self = setmetatable(fields, Optimizer)
    for _, group in ipairs(type(parameters[1]) == "table" and parameters or { { params = parameters } }) do
      self:add_param_group(group)
    end
    return self
  end
end
