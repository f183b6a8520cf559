-- Installs the build that is running the specs.
local process = require("support.process")

local installed = { build = require("lockstep.installation").prefix }

--- Returns the path of the program. `env` is for cmake.
function installed.under(prefix, env)
  local result = process.run({ "cmake", "--install", installed.build, "--prefix", prefix }, { env = env })
  assert(result.status == 0, result.output)
  return prefix .. "/bin/lockstep"
end

return installed
