-- Runs the scripts of this folder, each in an empty folder that goes when it ends.
local process = require("support.process")

local scratch = {}

scratch.root = process.run({ "pwd" }).stdout:match("[^\n]+")

--- The environment in which a script finds the specs' modules from any folder.
function scratch.environment(more)
  local env = { LUA_PATH_5_4 = scratch.root .. "/tests/?.lua;" .. package.path, OMP_NUM_THREADS = 1 }
  for name, value in pairs(more or {}) do
    env[name] = value
  end
  return env
end

function scratch.path(script)
  return ("%s/tests/survive/%s.lua"):format(scratch.root, script)
end

--- Returns what process.run does. Options: args, device, env, flags (for `lockstep run`) and timeout. What the
--- script last gave to survive.trail is added to the output, and to the error if time runs out.
function scratch.run(ranks, script, options)
  local folder <close> = process.folder()
  local device = options.device or "cpu"
  local words = { process.lockstep, "run", "-n", ranks, "--device", device, table.unpack(options.flags or {}) }
  words[#words + 1] = scratch.path(script)
  table.move(options.args, 1, #options.args, #words + 1, words)
  folder.write("trail", "")
  local ended, result = pcall(process.run, words,
    { cwd = folder.path, env = scratch.environment(options.env), timeout = options.timeout or 300 })
  local trail = process.read_file(folder.path .. "/trail"):match("^[^\0]*")
  if not ended then
    error(("%s\nIt was last at: %s"):format(result, trail), 0)
  end
  result.trail, result.output = trail, ("%s\nIt was last at: %s"):format(result.output, trail)
  return result
end

--- The same, but the job must succeed.
function scratch.succeed(ranks, script, options)
  local result = scratch.run(ranks, script, options)
  if result.status ~= 0 then
    error(("%s ended with status %d:\n%s"):format(script, result.status, result.output), 0)
  end
  return result
end

return scratch
