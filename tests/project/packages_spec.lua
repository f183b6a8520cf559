local expect = require("support.expect")
local shell = require("project.shell")

-- A list of three packages, and an installer that only makes files.
local MACHINE = [[
packages='
build|present|something at hand|true
build|libabsent-dev|Absent 2 or later|test -e $scratch/libabsent-dev
lint|unasked|something for another purpose|false'
can_install() { true; }
apt_get() { echo "apt-get $*" >&2; touch "$scratch/${*: -1}"; }
]]

local function run(code)
  return shell({ "packages" }, MACHINE .. code)
end

describe("the scripts' package step", function()
  it("names what is missing, and then installs only that", function()
    local result = run("need_packages build")
    assert.equal(0, result.status)
    assert.matches("^==> Installing with apt%-get: libabsent%-dev\n", result.stderr)
    assert.matches("apt%-get install[%l -]*recommends libabsent%-dev\n$", result.stderr)
  end)

  it("does nothing when everything is there", function()
    local result = run('touch "$scratch/libabsent-dev"; need_packages build')
    assert.equal(0, result.status)
    assert.not_matches("apt%-get", result.output)
  end)

  it("installs an optional package where it can, and otherwise goes on", function()
    local optional = "packages='build?|libextra-dev|Extra|false'; "
    expect.contains(run(optional .. "need_packages build").stderr, "recommends libextra-dev")
    local result = run(optional .. "apt_get() { false; }; need_packages build")
    assert.equal(0, result.status)
    expect.contains(result.stderr, "without Extra [libextra-dev]")
  end)

  it("lists what to install where it cannot", function()
    local result = run("can_install() { false; }; need_packages build")
    assert.equal(1, result.status)
    expect.contains(result.stderr, "Absent 2 or later [libabsent-dev]")
    assert.not_matches("at hand", result.stderr)
  end)

  it("fails when an installed package did not bring what was needed", function()
    local result = run("apt_get() { true; }; need_packages build")
    assert.equal(1, result.status)
    expect.contains(result.stderr, "[libabsent-dev]")
  end)
end)
