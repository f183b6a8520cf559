local expect = require("support.expect")
local process = require("support.process")
local scratch = require("survive.scratch")

local STEPS = math.tointeger(os.getenv("LOCKSTEP_SOAK_STEPS")) or 2000

describe(("%d steps on 2 ranks"):format(STEPS), function()
  it("leave memory, threads and file descriptors flat", function()
    -- A sanitizer keeps what has been freed, so the size of the process says nothing there.
    local sanitized = process.is_sanitized and "sanitized" or nil
    local result = scratch.succeed(2, "soak", { args = { STEPS, sanitized }, timeout = 300 + STEPS // 100 })
    expect.contains(result.stdout, "[0] file descriptors", "[1] file descriptors")
  end)
end)
