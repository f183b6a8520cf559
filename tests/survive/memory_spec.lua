-- Running out of memory at each point of a training step, and of the chores around it. A short run tries a sample.
local effort = require("survive.effort")
local native = require("support.native")
local process = require("support.process")
local scratch = require("survive.scratch")

local STRIDES = effort.is_long and { limit = 3, heap = 1, lua = 3 } or { limit = 29, heap = 29, lua = 97 }

--- A job may stop, if it says why. The sweep then goes on in another.
local function sweep_script(script, ranks, pool, spell, seed, env)
  local stride = STRIDES[pool]
  local position = 1 + seed % stride
  repeat
    local args = { pool, spell, position, stride, seed % ranks }
    local result = scratch.run(ranks, script, { args = args, env = env, flags = { "--timeout", 60 } })
    if result.status ~= 0 then
      local cause = ("\n" .. result.stderr):match(".*\n(lockstep: .*)") or ""
      assert(ranks > 1 and result.status == 1 and cause:find("^lockstep: ranks? [%d-]+ failed"), result.output)
      cause = cause:gsub("%S+%.lua", "") -- the scripts' folder is called memory
      assert((cause:find("memory") or cause:find("mismatch")) and not result.stdout:find("UNNAMED"), result.output)
      assert(not (cause:find("LEAK") or cause:find("WRONG")), result.output)
    end
    position = tonumber(result.trail) + stride
  until result.status == 0
  assert(position > 40, "hardly any memory was refused")
end

local function sweep(...)
  sweep_script("memory/steps", ...)
  sweep_script("memory/chores", ...)
end

describe("training goes on correctly, or stops and names the cause,", function()
  local folder, env, obstacle
  setup(function()
    folder = process.folder()
    env, obstacle = native.environment("survive/memory/scarcity", folder)
  end)

  teardown(function()
    local _ <close> = folder
  end)

  for ranks = 1, 2 do
    it(("at a limit on tensors, on %d ranks"):format(ranks), function()
      effort.rounds(0, function(seed)
        sweep(ranks, "limit", "lasting", seed)
      end)
    end)

    for pool, name in pairs({ heap = "the C heap", lua = "Lua" }) do
      it(("when %s runs out of memory, on %d ranks"):format(name, ranks), function()
        if not env then
          return pending(obstacle)
        end
        effort.rounds(0, function(seed)
          sweep(ranks, pool, "brief", seed, env)
          sweep(ranks, pool, "lasting", seed + 1, env)
        end)
      end)
    end
  end
end)
