--- The script of every rank in a reproduction's job. Its arguments are the file, and "faulty" or "right".
local path, side = ...

-- This leaves the launcher's standard error to its failure report, so nothing that a rank prints can pass for one.
require("lockstep.core").send_errors_to_output()
local repro = require("lockstep.repro").load(path)
if side == "faulty" then -- called by name, so that a traceback has it
  repro.faulty()
else
  repro.right()
end
