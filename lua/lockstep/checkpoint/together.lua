--- Runs stages of work that fail on every rank or on none, so that the ranks stay in step.
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local groups = require("lockstep.dist.groups")
local objects = require("lockstep.dist.objects")

local together = {}

--- Returns an error's message without the script's line, which will be put before it again.
---@param failure any
---@return string
function together.reason(failure)
  local message, place = tostring(failure), core.where() .. ": "
  return message:sub(1, #place) == place and message:sub(#place + 1) or message
end

---@param name string the function that the script called
---@param purpose string
---@param stage fun(): any
---@return any[] results for each rank, what its stage returned
function together.run(name, purpose, stage)
  local succeeded, result = pcall(stage)
  local own = succeeded and { result = result } or { failure = together.reason(result):gsub("^" .. name .. ": ", "") }
  local outcomes, results = objects.exchange(name, own, groups.world(), name .. ", " .. purpose), {}
  local everywhere = true
  for _, outcome in ipairs(outcomes) do
    everywhere = everywhere and outcome.failure == outcomes[1].failure
  end
  for member, outcome in ipairs(outcomes) do
    if outcome.failure then
      errors.raise(name, "%s%s", everywhere and "" or ("on rank %d: "):format(member - 1), outcome.failure)
    end
    results[member] = outcome.result
  end
  return results
end

return together
