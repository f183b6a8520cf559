--- A step that leaves no trace in the optimizer, for dist.verify. It works on a copy of the state, makes none of a
--- step's checks and no collective, and is not counted.
local defer = require("lockstep.defer")
local state = require("lockstep.optim.state")

--- Updates the parameters from their gradients. The caller puts the parameters back.
---@param optimizer lk.Optimizer
---@return table guard closing it gives the optimizer its own state again
return function(optimizer)
  local view = state.view(optimizer)
  local commit, undo = state.prepare(optimizer, view, state.match(optimizer, view), state.copying(view))
  return defer(undo, function()
    commit()
    for _, held in ipairs(optimizer.internal.held) do
      held.native:begin_trial()
    end
    optimizer.algorithm.step(optimizer)
  end)
end
