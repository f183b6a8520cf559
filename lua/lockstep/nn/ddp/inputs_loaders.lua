--- Compares the Loaders that have fed a step, or an evaluation before it, as facts that travel with its reduction.
local agreement = require("lockstep.data.agreement")
local batches = require("lockstep.data.batches")
local facts = require("lockstep.nn.ddp.facts")

--- For each wrapper, this holds how far Loaders had got at its last reduction, and where those of its latest facts were
--- made.
---@type table<lk.DDPState, { drawn: integer, evaluations: integer, wheres: string[], evaluated: string[] }>
local records = setmetatable({}, { __mode = "k" })

--- Ranks whose keys differ are not compared, so one that has drawn from an extra Loader by itself raises no alarm.
---@param state lk.DDPState
---@return string? key
---@return string? value
local function describe_loaders(state)
  local record = records[state]
  if batches.count == record.drawn then
    return nil
  end
  local feeding, key, value = batches.since(record.drawn), "", ""
  if not feeding[1] then -- the script has listed its batches in advance, or this was some other pass
    feeding[1], key = batches.latest, batches.latest.loader.where
  end
  record.drawn, record.wheres = batches.count, {}
  for i, batch in ipairs(feeding) do
    key, value = key .. batch.loader.members, value .. batch.description .. "\n"
    record.wheres[i], batch.loader.is_compared = batch.loader.where, true
  end
  return key, value
end

facts.declare({
  of = describe_loaders,
  explain = function(state, values)
    return agreement.explain(values, records[state].wheres)
  end,
})

--- The key differs, or is absent, on a rank that has made a pass by itself.
facts.declare({
  of = function(state)
    local record, pass = records[state], batches.latest_evaluation
    local count = batches.evaluations - record.evaluations
    if count == 0 or not pass then
      return nil
    end
    record.evaluations, record.evaluated = batches.evaluations, { pass.loader.where }
    return count .. pass.loader.members .. pass.loader.where, pass.description
  end,
  explain = function(state, values)
    return agreement.explain(values, records[state].evaluated)
  end,
})

--- Of the batches that were drawn before the wrapper was made, only the latest may still feed it.
---@param state lk.DDPState
return function(state)
  local latest, unknown = batches.latest, { "a line of another rank" }
  local drawn = latest and not latest.loader.is_compared and batches.count - 1 or batches.count
  records[state] = { drawn = drawn, evaluations = batches.evaluations, wheres = unknown, evaluated = unknown }
end
