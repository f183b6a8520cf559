--- Facts are texts on which the ranks must agree at each reduction. They travel in its ballot, as digests.
local core = require("lockstep.core")
local current = require("lockstep.capture.current")

--- `of` gives a key and a value, or nothing to abstain. The values are compared only if the keys are equal. `explain`
--- is given them by rank; once a GPU has found the difference, it has only this rank's.
---@class lk.Fact
---@field of fun(state: lk.DDPState): string?, string?
---@field explain fun(state: lk.DDPState, values: table<integer, string>): string

local facts = {}

---@type lk.Fact[] the first is in slot 0
facts.declared = {}

--- Every rank declares the same facts in the same order.
---@param fact lk.Fact
function facts.declare(fact)
  assert(#facts.declared < core.monitor_limits.facts, "the ballot has no room for another fact")
  facts.declared[#facts.declared + 1] = fact
end

---@param state lk.DDPState
local function give(state)
  local monitor = state.monitor
  for i, fact in ipairs(facts.declared) do
    local key, value = fact.of(state)
    if key then
      monitor.fact_values[i - 1] = value
      monitor.native:set_fact(i - 1, key, value --[[@as string]])
    end
  end
end

--- For the coming ballot.
---@param state lk.DDPState
function facts.give(state)
  if current.replay_hooks then
    current.replay_hooks:always(function()
      give(state)
    end)
  else
    give(state)
  end
end

return facts
