--- Every op that core declares, by name.
local core = require("lockstep.core")
require("lockstep.errors")

---@class lk.Ops
local ops = {}

for _, op in ipairs(core.ops) do
  ops[op.name] = op.call
end

return ops
