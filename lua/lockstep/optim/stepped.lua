--- What optimizers share with DDP and the shell, neither of which is given them: who has stepped, and on what.
local shell = require("lockstep.shell.entry")

local stepped = {}

local steps, last_steps = 0, setmetatable({}, { __mode = "k" })

--- Each is asked before a step on a gradient that no reducer holds.
---@type table<lk.WrappedModel, true>
stepped.wrapped_models = setmetatable({}, { __mode = "k" })

--- The schedules of each optimizer, in order of creation.
---@type table<lk.Optimizer, lk.Schedule[]>
stepped.schedules = setmetatable({}, { __mode = "k" })

---@param optimizer lk.Optimizer
function stepped.note(optimizer)
  steps = steps + 1
  last_steps[optimizer] = steps
  shell.note_step()
end

---@return integer moment
function stepped.now()
  return steps
end

---@param moment integer
---@return lk.Optimizer[]
function stepped.since(moment)
  local optimizers = {}
  for optimizer, last_step in next, last_steps do
    optimizers[#optimizers + 1] = last_step > moment and optimizer or nil
  end
  return optimizers
end

return stepped
