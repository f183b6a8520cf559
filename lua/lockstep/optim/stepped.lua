--- Which optimizers have stepped lately, so that ddp:join can name one that it was not given, and a prompt can pause
--- every rank after the same step.
local shell = require("lockstep.shell.entry")

local stepped = {}

local steps, last_steps = 0, setmetatable({}, { __mode = "k" })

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
