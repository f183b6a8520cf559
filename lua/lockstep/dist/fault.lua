local core = require("lockstep.core")
local groups = require("lockstep.dist.groups")
local plan = require("lockstep.dist.fault_plan")

--- Kills, stalls or delays a rank before one of its coming collectives. The other ranks ignore the call.
---@param fault lk.Fault
return function(fault)
  core.arm_fault(plan.check("fault", fault, groups.world():size()))
end
