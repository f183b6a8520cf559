--- Every op that core declares, by name, as scripts call it.
local core = require("lockstep.core")
require("lockstep.errors")

---@class lk.Ops
local ops = {}

for _, op in ipairs(core.ops) do
  ops[op.name] = op.strict_call or op.call
end

return ops
