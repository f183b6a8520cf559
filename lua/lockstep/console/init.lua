--- lk.console shows a training run in a terminal, and logs its metrics. Only rank 0 shows progress or writes a log.
local errors = require("lockstep.errors")

---@class lk.console
local console = {
  Log = require("lockstep.console.log"),
  Progress = require("lockstep.console.progress"),
  plot = require("lockstep.console.plot"),
}

return errors.export(console)
