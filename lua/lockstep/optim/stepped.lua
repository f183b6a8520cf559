--- Which optimizers have stepped lately, so that ddp:join can name one that it was not given.
local stepped = {}

local steps, last_steps = 0, setmetatable({}, { __mode = "k" })

---@param optimizer lk.Optimizer
function stepped.note(optimizer)
  steps = steps + 1
  last_steps[optimizer] = steps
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
