--- Explains what a monitor has found in a reduction or before a step. On the CPU every rank learns of a difference in
--- the same backward, so they can exchange what they know. On a GPU each learns of it at its own next wait, and has
--- only the monitor's findings.
local core = require("lockstep.core")
local facts = require("lockstep.nn.ddp.facts")
local objects = require("lockstep.dist.objects")
local ordered_pairs = require("lockstep.pairs")
local reports = require("lockstep.nn.ddp.reports")
local settings = require("lockstep.nn.ddp.settings")

---@param monitor lk.Monitor
---@param found lk.Findings
---@param is_late boolean
---@return string
local function explain_refusal(monitor, found, is_late)
  local ranks, longest, origins = monitor.group:ranks(), 1, {}
  for member, rank in ipairs(ranks) do
    if found[member].streak > longest then
      longest, origins = found[member].streak, {}
    end
    origins[#origins + 1] = (found[member].streak == longest or #ranks == 1) and rank or nil
  end
  local stepped = monitor.stepped_by[found.refused]
  local step = is_late and ("an earlier step%s was not applied, nor was any since"):format(
    stepped and stepped.step.where and ", at " .. stepped.step.where .. "," or "") or "no weight has been changed"
  local origin = origins[1] and "which arose on " .. reports.ranks(origins)
    or ("which arose on rank %d in or after the averaging"):format(core.job_rank())
  return ("the gradient of %s holds a NaN or an infinity, %s, so %s. Look for bad rows in that batch, or for a rate "
      .. "that is too high; check_finite = true stops the backward that makes it. To skip such a batch, test the norm "
      .. "from clip_grad_norm_ before stepping. To step all the same, wrap with check_finite = false")
    :format(reports.name(monitor, found.refused), origin, step)
end

--- Returns a clause that names a setting whose hint differs.
---@param monitor lk.Monitor
---@param found lk.Findings
---@param own table<string, string>?
---@return string?
local function find_hint(monitor, found, own)
  local candidates = { max_norm = "absent" }
  for key, text in next, own or {} do
    candidates[key] = text
  end
  for hint = 0, own and monitor.first_parameter - monitor.first_hint - 1 or -1 do
    local names, values = {}, {}
    for key, text in ordered_pairs(found.slots[monitor.first_hint + hint] and candidates or {}) do
      if settings.hint_of(key) == hint then
        names[#names + 1], values[#values + 1] = reports.setting_name(key), text
      end
    end
    if names[1] then
      return ("%s differed between the ranks (on rank %d it is now %s)"):format(table.concat(names, " or "),
        core.job_rank(), table.concat(values, " and "))
    end
  end
  return nil
end

---@param monitor lk.Monitor
---@param found lk.Findings
---@param together boolean
---@return string
local function explain_fault(monitor, found, together)
  local slot = math.huge
  for candidate, finding in next, found.slots do
    slot = finding.is_fault and math.min(slot, candidate) or slot
  end
  local own = {
    digest = found.slots[slot].digest,
    was_written = monitor.native:was_written(slot),
    settings = settings.describe(monitor.stepped_by[slot]),
    fact = monitor.fact_values[slot],
  }
  local all = together and objects.exchange("DDP", own, monitor.group, "finding how the replicas differ")
  local evidence, digests, values = {}, {}, {}
  for member, rank in ipairs(monitor.group:ranks()) do
    local known = all and all[member] or rank == core.job_rank() and own or nil
    if found[member].total ~= 0 then -- it has not run out of data
      evidence[rank], values[rank] = known, known and known.fact
      digests[rank] = all and all[member].digest or found[member].total
    end
  end
  local fact, state = facts.declared[slot + 1], monitor.wrapper and monitor.wrapper.state
  if fact then
    return state and next(values) and fact.explain(state, values) or "the ranks did not agree on their data"
  end
  local difference = reports.which_ranks(digests) or ("differs among " .. reports.ranks(monitor.group:ranks()))
  if slot >= monitor.first_buffer and slot < monitor.first_hint then
    return ("buffer %s %s, because each rank updates it from its own rows, and copying the first rank's to the "
        .. "others loses their updates. Update it from values that the ranks share, as after dist.all_reduce. Or wrap "
        .. "with broadcast_buffers = true to let the first rank's win, or false to let each keep its own")
      :format(reports.name(monitor, slot), difference)
  end
  local setting = not all and find_hint(monitor, found, own.settings) or nil
  return reports.parameter({
    monitor = monitor,
    slot = slot,
    evidence = evidence,
    difference = difference,
    setting = setting,
  })
end

---@param monitor lk.Monitor
---@param together boolean every rank of the group is in this same call
---@param is_late boolean a GPU found it, and has applied no step since
---@return string message
return function(monitor, together, is_late)
  local found = monitor.native:findings()
  if found.refused then
    return "DDP: " .. explain_refusal(monitor, found, is_late)
  end
  return (is_late and "DDP: an earlier backward found that " or "DDP: ") .. explain_fault(monitor, found, together)
end
