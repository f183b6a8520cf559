--- dist.verify: a step on all ranks, against the same step in one process.
local calls = require("lockstep.dist.calls")
local check = require("lockstep.check")
local core = require("lockstep.core")
local defer = require("lockstep.defer")
local errors = require("lockstep.errors")
local groups = require("lockstep.dist.groups")
local objects = require("lockstep.dist.objects")
local ordered_pairs = require("lockstep.pairs")
local random = require("lockstep.random")
local registry = require("lockstep.nn.registry")
local scope = require("lockstep.scope")
local snapshot = require("lockstep.nn.snapshot")

local FIELDS = {
  model = check.kind("a module", registry.is_module),
  loss = check.callable,
  batch = check.list,
  rtol = check.positive,
  quiet = check.boolean,
}

---@class lk.VerifyArguments
---@field model lk.Module
---@field loss fun(model: lk.Module, ...: any): lk.Tensor? it returns nothing if it calls backward itself
---@field batch? any[] this rank's; tensors are joined along dimension 1, and other values are rank 0's
---@field rtol? number of a parameter's largest gradient; by default it follows the dtype
---@field quiet? boolean does not print the report

--- What one run of the step did.
---@class lk.Trial
---@field grads table<integer, lk.Tensor> by the parameter's place
---@field is_random boolean

--- Until the guard closes, the model has no gradients and has copies as its buffers. Then all is as it was.
---@param model lk.Module
---@return table guard
local function set_aside(model)
  local buffers, copies, kept, random_state = {}, {}, {}, random.state()
  for _, module in ipairs(model:modules()) do
    snapshot.add(buffers, module, function(buffer)
      copies[buffer] = copies[buffer] or buffer:detach():clone()
      return copies[buffer]
    end)
  end
  for _, parameter in ipairs(model:parameters()) do
    kept[parameter] = {
      value = parameter:detach():clone(),
      version = core.version(parameter),
      grad = parameter.grad and parameter.grad:clone(),
      is_unreduced = core.is_unreduced(parameter),
    }
  end
  local imposed
  return defer(function()
    local _ <close> = imposed
    random.set_state(random_state)
    for parameter, was in next, kept do
      if core.version(parameter) ~= was.version then
        parameter:detach():copy_(was.value)
      end
      parameter.grad = nil
      parameter.grad = was.grad
      if was.is_unreduced then
        core.mark_unreduced(parameter)
      end
    end
  end, function()
    model:zero_grad()
    imposed = snapshot.impose(buffers)
  end)
end

---@param given lk.VerifyArguments
---@param batch any[]
---@return lk.Trial
local function try(given, batch)
  local _ <close> = set_aside(given.model)
  local _ <close> = scope.enable_grad()
  local random_state = random.state()
  local loss = given.loss(given.model, table.unpack(batch))
  if loss ~= nil then
    check.argument("verify", "what loss returns", loss, check.tensor):backward()
  end
  local trial = { grads = {}, is_random = random.state() ~= random_state }
  for i, parameter in ipairs(given.model:parameters()) do
    trial.grads[i] = parameter.grad and parameter.grad:to("float64", "cpu"):clone()
  end
  return trial
end

--- Collective.
---@param value any
---@param rows table<integer, true> collects the numbers of rows that the ranks hold of the first tensor
---@return any
local function join_batch(value, rows)
  if core.is_tensor(value) and value:dim() > 0 then
    local part = value:detach()
    local work = calls.start(part, "all_gather", groups.world(), nil, nil, false, "dist.verify's batch")
    local joined, sizes = calls.wait(part, work, true)
    for _, size in ipairs(next(rows) and {} or sizes) do
      rows[size] = true
    end
    return joined
  elseif type(value) ~= "table" or getmetatable(value) then
    return value
  end
  local joined = {}
  for key, entry in ordered_pairs(value) do
    joined[key] = join_batch(entry, rows)
  end
  return joined
end

local alone

---@param given lk.VerifyArguments
---@param batch any[]
---@return lk.Trial
local function try_alone(given, batch)
  local _ <close> = defer(function()
    groups.stand_in = nil
  end)
  groups.stand_in = alone
  return try(given, batch)
end

--- For each parameter, whether its value and its gradient are the same on every rank.
---@param model lk.Module
---@param trial lk.Trial
---@return { value: boolean, grad: boolean }[]
local function compare_ranks(model, trial)
  local own = {}
  for i, parameter in ipairs(model:parameters()) do
    own[i] = { value = core.fingerprint(parameter), grad = trial.grads[i] and core.fingerprint(trial.grads[i]) }
  end
  local all, same = objects.exchange("verify", own, groups.world(), "dist.verify"), {}
  for i = 1, #own do
    same[i] = { value = true, grad = true }
    for _, other in ipairs(all) do
      same[i].value = same[i].value and (other[i] or {}).value == own[i].value
      same[i].grad = same[i].grad and (other[i] or {}).grad == own[i].grad
    end
  end
  return same
end

--- Collective. Runs a step on all ranks, and then on rank 0 alone with the joined batch, and compares the gradients.
--- The model is left as it was found.
---@param given lk.VerifyArguments
---@return boolean agrees
---@return lk.VerifyReport report
return function(given)
  check.options("verify", check.argument("verify", "its argument", given, check.table), FIELDS)
  check.argument("verify", "model", given.model, FIELDS.model)
  check.argument("verify", "loss", given.loss, FIELDS.loss)
  if groups.stand_in then
    errors.raise("verify", "it cannot be called from the loss that it is verifying")
  end
  local world = groups.world()
  for _, module in ipairs(given.model:modules()) do
    local group = rawget(module, "process_group")
    if groups.kind.accepts(group) and group:size() ~= world:size() then
      errors.raise("verify", "it compares all ranks with one process, but this %s has a smaller group",
        module.class_name)
    end
  end
  alone = alone or core.new_group({ 0 })

  local rows = {}
  local batch = join_batch(given.batch or {}, rows)
  local distributed = try(given, given.batch or {})
  local same = compare_ranks(given.model, distributed)
  local findings
  if world:rank() == 0 then
    local ran, result = pcall(function()
      return require("lockstep.dist.verify.compare")({
        model = given.model,
        distributed = distributed,
        single = try_alone(given, batch),
        same = same,
        ranks = world:size(),
        is_uneven = next(rows, (next(rows))) ~= nil,
        rtol = given.rtol,
      })
    end)
    findings = ran and result or tostring(result)
  end
  findings = objects.broadcast_object(findings)
  if type(findings) == "string" then
    errors.raise("verify", "the step failed as one process on the joined batch: %s", findings)
  end
  local report = require("lockstep.dist.verify.report")(findings, world:size())
  if world:rank() == 0 and not given.quiet then
    print(report)
  end
  return report.ok, report
end
