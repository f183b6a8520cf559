--- What optimizers share with DDP and the shell, neither of which is given them: who has stepped, and on what.
local core = require("lockstep.core")

local stepped = {}

local steps, last_steps = 0, setmetatable({}, { __mode = "k" })
local counts = setmetatable({}, { __mode = "k" })

--- Each is asked before a step on a gradient that no reducer holds.
---@type table<lk.WrappedModel, true>
stepped.wrapped_models = setmetatable({}, { __mode = "k" })

--- The schedules of each optimizer, in order of creation.
---@type table<lk.Optimizer, lk.Schedule[]>
stepped.schedules = setmetatable({}, { __mode = "k" })

--- When the last step ended, and how long after the one before.
stepped.time, stepped.seconds = 0, 0

--- Called after each step while a prompt waits for one.
---@type fun()?
stepped.on_step = nil

--- The parameters that are meant to differ between ranks.
---@type table<lk.Tensor, true>
stepped.per_rank = setmetatable({}, { __mode = "k" })

--- Called when an optimizer gains a group, by its constructor too.
---@param _ lk.Optimizer
---@param group table
function stepped.add_group(_, group)
  for _, parameter in ipairs(group.per_rank and group.params or {}) do
    stepped.per_rank[parameter] = true
  end
end

--- Called before a step asks whether its gradients have been reduced.
---@param _ lk.Optimizer
function stepped.before_check(_) end

--- Runs the update of a step whose settings are valid. It raises, with nothing changed, if the step must not be taken.
---@param optimizer lk.Optimizer
---@param update fun(optimizer: lk.Optimizer)
function stepped.run(optimizer, update)
  update(optimizer)
end

---@param optimizer lk.Optimizer
function stepped.note(optimizer)
  local now = core.time()
  stepped.time, stepped.seconds = now, steps > 0 and now - stepped.time or 0
  steps = steps + 1
  last_steps[optimizer], counts[optimizer] = steps, (counts[optimizer] or 0) + 1
  core.note_step(counts[optimizer])
  if stepped.on_step then
    stepped.on_step()
  end
end

---@return integer moment the steps so far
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
