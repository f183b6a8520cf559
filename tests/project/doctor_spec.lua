local expect = require("support.expect")
local installed = require("project.installed")
local process = require("support.process")
local target = require("support.target")

--- Installs Lockstep, runs a line of sh in the prefix to damage it, and asks the doctor.
local function examine(damage, env)
  local folder <close> = process.folder()
  local program = installed.under(folder.path)
  assert.equal("", process.run({ "sh", "-c", damage }, { cwd = folder.path }).output)
  local result = process.run({ program, "doctor" }, { env = env })
  return result.status, (result.output:gsub(" +", " ")), process.run({ program, "repro" }, { env = env }).stderr
end

describe("lockstep doctor", function()
  it("prints versions, devices and back ends, and tries a collective #device", function()
    local result = process.run({ process.lockstep, "doctor" })
    assert.same({ 0, "" }, { result.status, result.stderr }, result.stdout)
    assert.matches("Lua 5%.4%.%d+, oneDNN %d+%.%d+", result.stdout)
    expect.contains(result.stdout, require("lockstep").version, "an all_reduce on 2 cpu ranks gave the right sum")
    if target.type == "cuda" then
      expect.contains(result.stdout, "GPU(s)", "cuda ranks gave the right sum", "a convolution gave the right result")
    end
  end)

  it("says how to get the optional parts, and passes without them", function()
    local status, text = examine("rm -f lib/liblockstep-gloo.so lib/liblockstep-npz.so lib/liblockstep-cuda*.so")
    assert.equal(0, status, text)
    expect.contains(text, "absent gloo", "apt install libgloo-dev", "absent cuda", "with the CUDA Toolkit")
    expect.contains(text, "absent npz", "apt install libzip-dev")
  end)

  it("names a library that the runtime cannot find, and its package", function()
    local status, text, other_command = examine("sed -i 's/libuv\\.so\\.1/libuv.so.9/' lib/liblockstep-runtime.so")
    assert.equal(1, status)
    expect.contains(text, "FAILED runtime", "libuv.so.9", "To fix: install libuv (libuv1)")
    expect.contains(other_command, "`lockstep doctor` says what is missing")
  end)

  it("goes on past damaged parts, and names each", function()
    local status, text = examine([[
      rm -r share/lockstep/scripts lib/lua/5.4/lockstep/editor.so
      echo junk >lib/liblockstep-gloo.so
      echo 'error("cut short")' >share/lua/5.4/argparse.lua
    ]], { LOCKSTEP_CUDA_PLUGIN = "/no/such.so" })
    assert.equal(1, status)
    expect.contains(text, "FAILED scripts", "FAILED argparse", "apt install lua-argparse", "FAILED line editor",
      "FAILED cuda", "FAILED shm", "FAILED gloo")
  end)

  it("names a part of the Lua library that is missing, whether or not its own job needs it", function()
    for _, part in ipairs({ "optim", "testing" }) do
      local status, text = examine(("rm share/lua/5.4/lockstep/%s/init.lua"):format(part))
      assert.equal(1, status)
      expect.contains(text, "FAILED Lua library", "lockstep." .. part, "install Lockstep again", "Something FAILED")
      assert.is_nil(text:find("no file"))
    end
  end)

  it("fails when a collective gives a wrong sum", function()
    local status, text = examine([[
      cd share/lua/5.4/lockstep/dist
      sed -i 's/^return errors.export(dist)/function dist.all_reduce(t) return t end &/' init.lua
    ]])
    assert.equal(1, status)
    expect.contains(text, "FAILED shm", "wrong sum")
  end)

  it("refuses arguments", function()
    assert.equal(2, process.run({ process.lockstep, "doctor", "--all" }).status)
  end)
end)
