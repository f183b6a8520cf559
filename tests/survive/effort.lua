-- How long the searches in this folder go on. Each makes one round, with the seed LOCKSTEP_FUZZ_SEED, and then rounds
-- with the seeds after it until its share of LOCKSTEP_SURVIVE_SECONDS has passed.
local lk = require("lockstep")

local effort = {}

local SEED = math.tointeger(os.getenv("LOCKSTEP_FUZZ_SEED")) or 1
local SECONDS = tonumber(os.getenv("LOCKSTEP_SURVIVE_SECONDS")) or 0

effort.is_long = SECONDS > 0

--- Calls round(seed). A failure names the seed that repeats it.
function effort.rounds(share, round)
  local deadline, seed = lk.time() + share * SECONDS, SEED
  repeat
    local passed, problem = pcall(round, seed)
    if not passed then
      error(("with LOCKSTEP_FUZZ_SEED=%d: %s"):format(seed, problem), 0)
    end
    seed = seed + 1
  until lk.time() > deadline
end

return effort
