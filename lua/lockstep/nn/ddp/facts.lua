--- A fact is a text on which the ranks must agree at each reduction. Its digest travels in the last bucket.
local core = require("lockstep.core")
local current = require("lockstep.capture.current")

--- `of` returns a key and a value, or nothing if this rank is not to be compared. The values are compared only if the
--- keys are equal. `explain` is given the values by rank, but has only this rank's if a GPU found the difference.
---@class lk.Fact
---@field of fun(state: lk.DDPState): string?, string?
---@field explain fun(state: lk.DDPState, values: table<integer, string>): string

local facts = {}

---@type lk.Fact[] the first is in slot 0
facts.declared = {}

--- Every rank declares the same facts in the same order.
---@param fact lk.Fact
function facts.declare(fact)
  assert(#facts.declared < core.monitor_limits.facts, "a monitor has no room for another fact")
  facts.declared[#facts.declared + 1] = fact
end

---@param state lk.DDPState
local function give(state)
  local monitor, declared = state.monitor, facts.declared
  for i = 1, #declared do
    local key, value = declared[i].of(state)
    if key then
      monitor.fact_values[i - 1] = value
      monitor.native:set_fact(i - 1, key, value --[[@as string]])
    end
  end
end

--- Gives the monitor the facts for the coming reduction.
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
