-- Runs a script, or a function of a spec, on several ranks. Unlike lockstep.testing, it gives a spec the launcher's
-- own command line, environment and streams.
local parcel = require("lockstep.testing.parcel")
local process = require("support.process")
local target = require("support.target")

local job = {}

--- Runs Lua source as script.lua, and returns what process.run does.
--- Options: those of process.run, flags (for `lockstep run`) and args (for the script).
function job.run(ranks, source, options)
  options = options or {}
  local folder <close> = process.folder()
  local spread = os.getenv("LOCKSTEP_TEST_SPREAD") -- gives each rank a launcher, as if it had a host to itself
  local words = { process.lockstep, "run", "-n", spread and 1 or ranks }
  local script = folder.write("script.lua", source)
  for _, list in ipairs({ target.run_flags, options.flags or {}, { script }, options.args or {} }) do
    table.move(list, 1, #list, #words + 1, words)
  end
  return spread and require("hosts.crowd").spread(ranks, words, options) or process.run(words, options)
end

local RANK_SOURCE = [[
package.path = "./tests/?.lua;./tests/?/init.lua;" .. package.path
assert = require("luassert")
local dist = require("lockstep").dist
require("lockstep.testing.parcel").unpack(%q)(dist.rank(), dist.world_size(), dist.device())]]

--- Calls body(rank, world_size, device) on every rank, and returns what process.run does.
function job.attempt(ranks, body, options)
  return job.run(ranks, RANK_SOURCE:format(assert(parcel.pack(body, "the body"))), options)
end

--- The same, but the job must succeed.
function job.on_ranks(ranks, body, options)
  local result = job.attempt(ranks, body, options)
  if result.status ~= 0 then
    error(("the job of %d ranks ended with status %d:\n%s"):format(ranks, result.status, result.output), 2)
  end
  return result
end

return job
