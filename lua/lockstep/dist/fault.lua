local core = require("lockstep.core")
local groups = require("lockstep.dist.groups")
local plan = require("lockstep.dist.fault_plan")

--- Kills, stalls or delays a rank before one of its coming collectives. The other ranks ignore the call.
---@usage dist.fault({ action, rank, at = 1, collective, seconds })
---@param fault lk.Fault
return function(fault)
  core.arm_fault(plan.check("fault", fault, groups.world():size()))
end
