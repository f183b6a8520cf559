--- A loose parameter is stepped on gradients from backward, but belongs to no wrapper. It is compared if anything shows
--- that the ranks train it together: it shares an optimizer or a backward with a wrapper, or a Loader shares the data.
--- Otherwise each rank may be training a model of its own, and it is left alone.
local batches = require("lockstep.data.batches")
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local monitors = require("lockstep.nn.ddp.monitors")
local objects = require("lockstep.dist.objects")
local registry = require("lockstep.nn.registry")
local reports = require("lockstep.nn.ddp.reports")

--- Returns the names that the script's variables give to parameters, directly or as a module's fields.
---@param wanted table<lk.Tensor, any>
---@return table<lk.Tensor, string>
local function find_variables(wanted)
  local names = {}
  local function consider(variable, value)
    if variable:find("^%(") or value == nil then
      return
    elseif wanted[value] then
      names[value] = variable
    elseif registry.is_module(value) then
      local is_listed, parameters, fields = pcall(registry.list, value, "parameter")
      for i, parameter in ipairs(is_listed and parameters or {}) do
        names[parameter] = names[parameter] or variable .. "." .. fields[i]
      end
    end
  end
  for level = 2, 100 do
    local frame = debug.getinfo(level, "Sfu")
    if not frame then
      break
    elseif frame.what ~= "C" and not errors.is_in_library(frame.source) then
      local place = 1
      while debug.getlocal(level, place) do
        consider(debug.getlocal(level, place))
        place = place + 1
      end
      for upvalue = 1, frame.nups do
        consider(debug.getupvalue(frame.func, upvalue))
      end
    end
  end
  return names
end

---@param optimizer lk.Optimizer
---@return { parameter: lk.Tensor, name: string, place: integer }[]
local function list_unmonitored(optimizer)
  local found, wanted, place = {}, {}, 0
  for i, group in ipairs(optimizer.param_groups) do
    for j, parameter in ipairs(group.params) do
      local known = monitors.places[parameter]
      place = place + (known and not known.key and 0 or 1)
      if not group.per_rank and core.is_unmonitored(parameter) then
        wanted[parameter] = ("number %d in group %d of %s"):format(j, i, optimizer.algorithm.name)
        found[#found + 1] = { parameter = parameter, place = place }
      end
    end
  end
  local variables = find_variables(wanted)
  for _, entry in ipairs(found) do
    local name = variables[entry.parameter] or registry.name_of(entry.parameter)
    entry.name = name and ("%s (%s)"):format(name, wanted[entry.parameter]) or wanted[entry.parameter]
  end
  return found
end

--- This is collective. That is safe, because too little has been sent for one rank to be stepping on behalf of all.
---@param found { parameter: lk.Tensor, name: string }[]
---@param loader lk.LoaderIdentity
local function check_gradients_agree(found, loader)
  local own = { shapes = "", digests = {} }
  for i, entry in ipairs(found) do
    own.shapes = own.shapes .. table.concat(entry.parameter.shape, ",") .. ";"
    own.digests[i] = core.tensor_digest(entry.parameter.grad, "step")
  end
  local purpose = "the first step of a model that DDP does not wrap, which per_rank = true skips"
  local all, ranks = objects.exchange("step", own, loader.group, purpose), loader.group:ranks()
  for i, entry in ipairs(found) do
    local digests = {}
    for member, other in ipairs(all) do
      digests[ranks[member]] = other.shapes == own.shapes and other.digests[i] or nil
    end
    local difference = reports.which_ranks(digests)
    if difference then
      errors.raise("step", "the Loader made at %s shares the data among %d ranks, but the model was never wrapped, "
        .. "so its gradients were never reduced and each rank would train its own: the gradient of parameter %s %s. "
        .. "Wrap the model with nn.DDP, or average the gradients with dist.all_reduce. %s", loader.where, loader.ranks,
        entry.name, difference, reports.PER_RANK)
    end
  end
end

--- Returns whether the optimizer was made for the current batch and holds no module's weights, like one that searches
--- for an adversarial input. If it outlives the batch, it is compared then.
---@param optimizer lk.Optimizer
---@param since lk.StepMarks
---@return boolean
local function serves_one_batch(optimizer, since)
  local batch = batches.latest
  if not (batch and batch.is_current and batch.serial == since.batches) then
    return false
  end
  for _, group in ipairs(optimizer.param_groups) do
    for _, parameter in ipairs(group.params) do
      if registry.name_of(parameter) then
        return false
      end
    end
  end
  return true
end

--- Gives the optimizer's loose parameters to a monitor, if they are to be compared.
---@param optimizer lk.Optimizer
---@param since lk.StepMarks
---@param elements integer of those parameters
---@param monitor lk.Monitor? of a wrapper with which they share the optimizer or a backward
---@return boolean adopted
return function(optimizer, since, elements, monitor)
  if serves_one_batch(optimizer, since) then
    return false
  end
  local batch = batches.latest
  local loader = batch and (batch.is_current or batch.serial > since.batches) and batch.loader
  if not monitor and loader and monitors.reductions > since.reductions then
    monitor = monitors.last_reduced
  end
  if not (monitor or loader) or monitor and (monitor.size == 1 or not monitor.compares_parameters) then
    return false
  end
  local found, spread = list_unmonitored(optimizer), 0
  if not monitor then
    ---@cast loader lk.LoaderIdentity
    if core.shared_elements() - since.shared_elements < math.max(elements, 2) then
      check_gradients_agree(found, loader)
    end
    monitor = monitors.of_unwrapped(loader.group, found[1].parameter.device)
  end
  for _, size in ipairs(found[1].parameter.shape) do
    spread = spread * 31 + size
  end
  for _, entry in ipairs(found) do
    monitor:adopt(entry.parameter, entry.name, entry.place, spread)
  end
  return true
end
