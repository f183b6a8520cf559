--- Writes the messages for replicas that differ, wherever the difference was found.
local ordered_pairs = require("lockstep.pairs")

local reports = {}

reports.PER_RANK = "If it is meant to differ between ranks, give its optimizer or its group per_rank = true"

---@param ranks integer[]
---@return string
function reports.ranks(ranks)
  return (#ranks > 1 and "ranks " or "rank ") .. table.concat(ranks, ", ")
end

--- Returns the lowest rank that has the commonest value, and the ranks that have another.
---@param values table<integer, any> by rank
---@return integer? usual
---@return integer[] outliers
local function find_outliers(values)
  local counts, usual, outliers = {}, nil, {}
  for _, value in next, values do
    counts[value] = (counts[value] or 0) + 1
  end
  for rank, value in ordered_pairs(values) do
    usual = (not usual or counts[value] > counts[values[usual]]) and rank or usual
  end
  for rank, value in ordered_pairs(values) do
    outliers[#outliers + 1] = value ~= values[usual] and rank or nil
  end
  return usual, outliers
end

--- Returns a clause such as "on rank 1 differs from that on rank 0", or nil if none differs.
---@param digests table<integer, any> by rank
---@return string?
function reports.which_ranks(digests)
  local usual, outliers = find_outliers(digests)
  return outliers[1] and ("on %s differs from that on rank %d"):format(reports.ranks(outliers), usual)
end

--- This is what one rank knows of a parameter that differs.
---@class lk.Evidence
---@field digest integer?
---@field was_written boolean?
---@field settings table<string, string>? of its last step

---@param key string
---@return string
function reports.setting_name(key)
  return key == "max_norm" and "clip_grad_norm_'s max_norm" or key == "lr" and "the learning rate lr" or key
end

--- Returns a clause that names the first setting in which the ranks' steps differed.
---@param evidence table<integer, lk.Evidence> by rank
---@return string?
local function find_setting(evidence)
  local keys = {}
  for _, known in next, evidence do
    for key in next, known.settings or {} do
      keys[key] = key == "optimizer" and 1 or key == "max_norm" and 3 or 2
    end
  end
  for priority = 1, 3 do
    for key, own_priority in ordered_pairs(keys) do
      local values = {}
      for rank, known in next, own_priority == priority and evidence or {} do
        values[rank] = known.settings and (known.settings[key] or "absent")
      end
      local usual, outliers = find_outliers(values)
      if outliers[1] then
        return ("%s was %s on rank %d but %s on rank %d"):format(reports.setting_name(key), values[outliers[1]],
          outliers[1], values[usual], usual)
      end
    end
  end
  return nil
end

---@param evidence table<integer, lk.Evidence>
---@param field string
---@return integer[] with the ranks that have it
---@return integer[] without
local function split_by(evidence, field)
  local with, without = {}, {}
  for rank, known in ordered_pairs(evidence) do
    table.insert(known[field] and with or without, rank)
  end
  return with, without
end

local SAME_STEP = "Every rank must take the same step, so base any decision on a value that they share, such as the "
  .. "loss after dist.all_reduce"
local SAME_WRITE = "Make the same change on every rank, or make it before wrapping, or follow it with dist.broadcast"

---@param monitor lk.Monitor
---@param slot integer
---@param evidence table<integer, lk.Evidence>
---@param setting string?
---@return string
local function cause_and_remedy(monitor, slot, evidence, setting)
  local stepped = monitor.stepped_by[slot]
  local step = stepped and stepped.step.where and ("the step at %s"):format(stepped.step.where) or "a step"
  local writers = split_by(evidence, "was_written")
  local steppers, idlers = split_by(evidence, "settings")
  if setting then
    return ("In %s, %s. %s"):format(step, setting, SAME_STEP)
  elseif slot < monitor.first_buffer and not writers[1] then
    return ("It is updated by %s but is outside any DDP wrapper, so its gradient is never reduced. Make it a part of "
      .. "the wrapped model, wrap it too, or average its gradient with dist.all_reduce from equal weights"):format(step)
  elseif writers[1] and not steppers[1] then
    return ("No optimizer steps it, and it was written on %s, as by load_state_dict or a hand-written update. %s. A "
      .. "hand-written update needs gradients that were reduced, by a backward through the wrapper and outside "
      .. "no_sync, unless the wrapper has allow_unsynced_step = true"):format(reports.ranks(writers), SAME_WRITE)
  elseif writers[1] then
    return ("It was written on %s after the model was wrapped, as by load_state_dict, an initialiser or an in-place "
        .. "op, and %s did not find or leave it equal. %s. To undo a change exactly, copy the old value back")
      :format(reports.ranks(writers), step, SAME_WRITE)
  elseif steppers[1] and idlers[1] then
    return ("It is updated by %s on %s, but by none on %s. Step it on every rank, or broadcast it after each step")
      :format(step, reports.ranks(steppers), reports.ranks(idlers))
  end
  return ("Either %s differed, because a gradient was changed after its reduction or the optimizer's state was, or it "
      .. "was written after the model was wrapped, as by load_state_dict. Every rank must make the same changes")
    :format(step)
end

---@class lk.Drift
---@field monitor lk.Monitor
---@field slot integer
---@field evidence table<integer, lk.Evidence> by rank, for those that could be asked
---@field name? string in place of the slot's
---@field difference? string which ranks differ, if the evidence does not show it
---@field setting? string likewise, the setting that does

--- Returns the whole message for a parameter that differs.
---@param drift lk.Drift
---@return string
function reports.parameter(drift)
  local monitor, digests = drift.monitor, {}
  for rank, known in next, drift.evidence do
    digests[rank] = known.digest
  end
  local difference = drift.difference or reports.which_ranks(digests)
    or "differs among " .. reports.ranks(monitor.group:ranks())
  local cause = cause_and_remedy(monitor, drift.slot, drift.evidence, drift.setting or find_setting(drift.evidence))
  return ("the replicas have drifted apart: parameter %s %s. %s. %s"):format(
    drift.name or reports.name(monitor, drift.slot), difference, cause, reports.PER_RANK)
end

--- Returns the name of what a slot holds. Loose parameters and late buffers may have to share one.
---@param monitor lk.Monitor
---@param slot integer
---@return string
function reports.name(monitor, slot)
  local names = monitor.names[slot] or { "(one that only other ranks have)" }
  return table.concat(names, " or ", 1, math.min(#names, 4)) .. (#names > 4 and " or another" or "")
end

return reports
