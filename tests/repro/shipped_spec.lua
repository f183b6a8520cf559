local expect = require("support.expect")
local process = require("support.process")
local shipped = require("lockstep.repro.shipped")
local target = require("support.target")

describe("the shipped reproductions", function()
  it("all reproduce, from any folder #device", function()
    local words = { process.lockstep, "repro", "--all", "--device", target.type }
    local result = process.run(words, { cwd = "/", timeout = 600 })
    local count = #shipped.names()
    expect.contains(result.output, ("\n%d of %d reproduced\n"):format(count, count))
    assert.equal(0, result.status)
  end)

  it("are listed, a line each", function()
    local result = process.run({ process.lockstep, "repro" }, { cwd = "/" })
    local listed = {}
    for line in result.stdout:gmatch("[^\n]+") do
      listed[#listed + 1] = assert(line:match("^(%S+) +%d ranks? +%u"), line)
    end
    assert.same({ 0, "", shipped.names() }, { result.status, result.stderr, listed })
  end)

  it("can be asked for by name, by case or by subject", function()
    for _, word in ipairs({ "f1-gradient-count", "F1", "gradient-count" }) do
      local result = process.run({ process.lockstep, "repro", word })
      assert.equal(0, result.status)
      expect.contains(result.stdout, "forgets the group argument", "pull/6625", "(expected 2, got 1)", "Reproduced.")
    end
  end)

  it("are each in the manual", function()
    local page = process.read_file("docs/repro.md")
    for _, name in ipairs(shipped.names()) do
      expect.contains(page, ("[`%s`](../scripts/repro/%s.lua)"):format(name, name))
    end
  end)
end)
