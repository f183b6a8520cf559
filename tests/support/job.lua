-- Runs a script, or a function of a spec, on several ranks.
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

local function library_expression(value)
  local lk = require("lockstep")
  for _, name in ipairs({ "nn", "optim", "dist" }) do
    if rawequal(value, lk[name]) then
      return 'require("lockstep").' .. name
    end
  end
  for name, module in pairs(package.loaded) do
    if rawequal(value, module) then
      return ("require(%q)"):format(name)
    end
  end
end

--- Source that rebuilds a value in another process: modules by name, functions with their upvalues, and plain data.
local function expression(value)
  if type(value) == "function" then
    local upvalues = {}
    for index = 1, debug.getinfo(value, "u").nups do
      local name, upvalue = debug.getupvalue(value, index)
      upvalues[index] = ("[%d] = %s"):format(index, name == "_ENV" and "_G" or expression(upvalue))
    end
    return ("rebuild(%q, { %s })"):format(string.dump(value), table.concat(upvalues, ", "))
  elseif type(value) ~= "table" then
    return ("%q"):format(value)
  end
  local library = library_expression(value)
  if library then
    return library
  end
  local fields = {}
  for key, field in pairs(value) do
    fields[#fields + 1] = ("[%s] = %s"):format(expression(key), expression(field))
  end
  return "{ " .. table.concat(fields, ", ") .. " }"
end

local PRELUDE = [[
package.path = "./tests/?.lua;./tests/?/init.lua;" .. package.path
assert = require("luassert")
local function rebuild(code, upvalues)
  local fn = load(code, "spec", "b")
  for index = 1, debug.getinfo(fn, "u").nups do
    debug.setupvalue(fn, index, upvalues[index])
  end
  return fn
end
local dist = require("lockstep").dist
]]

--- Calls body(rank, world_size, device) on every rank, and returns what process.run does.
function job.attempt(ranks, body, options)
  return job.run(ranks, PRELUDE .. expression(body) .. "(dist.rank(), dist.world_size(), dist.device())", options)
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
