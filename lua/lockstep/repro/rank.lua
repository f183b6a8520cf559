--- Every rank of a trial runs this script. Its arguments are the reproduction's file, and "faulty" or "right".
local path, side = ...

-- This leaves only the failure report on the launcher's standard error, so a rank's output cannot be mistaken for it.
require("lockstep.core").send_errors_to_output()
local repro = require("lockstep.repro").load(path)
if side == "faulty" then -- Each side is called by name, so that a traceback shows it.
  repro.faulty()
else
  repro.right()
end
