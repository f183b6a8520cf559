-- scripts/test.sh fails if the specs leave a CUDA kernel unlaunched.
local expect = require("support.expect")
local gpu = require("backends.gpu")
local process = require("support.process")
local shell = require("project.shell")

local function check(folder)
  local env = { LOCKSTEP_BUILD_DIR = process.lockstep:match("^(.*)/bin/"), KERNELS = folder.path }
  return shell({ "specs" }, 'count 1 0 0; require_every_kernel "$KERNELS"; finish_tally', { env = env })
end

describe("the check that every kernel has run #device", function()
  local _, on_simulator = gpu.spec_makers(it, pending)

  on_simulator("names each instantiation that has not, and passes once there is none #simulator", function()
    local folder <close> = process.folder()
    expect.contains(check(folder).stdout, "FAIL the simulator recorded no kernel", "1 failed")

    local script = folder.write("script.lua", [[
      print(require("lockstep").ones({ 64 }, { device = "cuda" }):sin():sum():item())
    ]])
    assert.equal(0, process.run({ process.lockstep, script }, { env = { LOCKSTEP_SIM_COVERAGE = folder.path } }).status)
    local result = check(folder)
    assert.equal(1, result.status)
    expect.contains(result.stdout, "FAIL no spec ran these CUDA kernels", "map_elements_kernel<float, lk::map_sin,",
      "map_packs_kernel<double, lk::map_sin,", "tiled_kernel<long>")
    assert.is_nil(result.stdout:find("map_packs_kernel<float, lk::map_sin,", 1, true))

    folder.write("ran", process.read_file(folder.path .. "/all"))
    assert.equal(0, check(folder).status)
  end)
end)
