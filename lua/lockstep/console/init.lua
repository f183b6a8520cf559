--- Showing a training run in a terminal.
local errors = require("lockstep.errors")

---@class lk.console
local console = {
  Log = require("lockstep.console.log"),
  Progress = require("lockstep.console.progress"),
  plot = require("lockstep.console.plot"),
}

return errors.export(console)
