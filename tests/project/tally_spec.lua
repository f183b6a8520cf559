-- A wrong count would let a broken commit pass.
local expect = require("support.expect")
local process = require("support.process")
local shell = require("project.shell")

--- Runs the sources as the spec files of the folder $SPECS, with two workers, by `commands` or else in one run.
--- Returns the closing line, and the whole result.
local function tally(sources, commands)
  local folder <close> = process.folder()
  for index, source in ipairs(sources) do
    folder.write(index .. "_spec.lua", source)
  end
  local build = process.lockstep:match("^(.*)/bin/")
  local env = { LOCKSTEP_BUILD_DIR = build, CMAKE_BUILD_PARALLEL_LEVEL = 2, SPECS = folder.path }
  local result = shell({ "specs" }, (commands or 'run_specs title "$SPECS"') .. "\nfinish_tally", { env = env })
  return result.stdout:match("([^\n]*)\n$"), result
end

local PASSES = 'it("passes", function() assert.is_true(true) end)\n'

describe("the closing line of a test run", function()
  it("sums the runs, and counts a pending spec as skipped", function()
    local line, result = tally({ PASSES, PASSES .. 'it("waits", function() pending("no GPU") end)' },
      'run_specs one "$SPECS/1_spec.lua"; run_specs two "$SPECS/2_spec.lua"')
    assert.equal("2 passed, 0 failed, 1 skipped", line)
    assert.equal(0, result.status)
    expect.contains(result.stdout, "skipped: waits (", "no GPU")
  end)

  for fault, source in pairs({
    ["a failed assertion"] = 'it("fails", function() assert.equal(1, 2) end)',
    ["an error in a spec"] = 'it("raises", function() error("broken") end)',
    ["a file that does not load"] = "it(",
    ["a file that raises"] = 'error("broken")',
    ["a file with no spec"] = "",
    ["a process that ends early with status 0"] = 'it("leaves", function() require("os").exit(0, true) end)',
    ["a process that is killed"] = 'it("dies", function() os.execute("kill -KILL $PPID") end)',
  }) do
    it("counts " .. fault .. " as a failure, and goes on", function()
      local line, result = tally({ source, PASSES })
      assert.equal("1 passed, 1 failed, 0 skipped", line)
      assert.matches("failed in: %S+/1_spec.lua\n", result.stdout)
      assert.equal(1, result.status)
    end)
  end

  it("fails when nothing ran", function()
    local line, result = tally({ PASSES }, 'run_specs title --filter nothing "$SPECS"')
    assert.equal("0 passed, 0 failed, 0 skipped", line)
    assert.equal(1, result.status)
  end)

  it("counts a wrong option or path as one failure", function()
    local commands = 'run_specs title --no-such-option "$SPECS"; run_specs title "$SPECS" "$SPECS/absent"'
    assert.equal("0 passed, 2 failed, 0 skipped", (tally({ PASSES, PASSES }, commands)))
  end)
end)

describe("the files of a test run", function()
  it("are chosen and filtered by busted's options", function()
    local tagged = 'it("is chosen #this", function() end) it("is not", error)'
    local commands = 'run_specs title --tags this --exclude-pattern ^3 "$SPECS"'
    assert.equal("2 passed, 0 failed, 0 skipped", (tally({ tagged, tagged, "it(", PASSES }, commands)))
  end)

  it("run side by side, and each one's output stays whole", function()
    local MEETS = [[it("meets the other", function()
      io.write("first half of @, "):flush()
      assert(os.execute('touch "$SPECS/@"; until test -e "$SPECS/a" -a -e "$SPECS/b"; do sleep 0.01; done'))
      io.write("second half of @\n"):flush()
    end)]]
    local line, result = tally({ (MEETS:gsub("@", "a")), (MEETS:gsub("@", "b")) })
    assert.equal("2 passed, 0 failed, 0 skipped", line)
    expect.contains(result.stdout, "first half of a, second half of a\n", "first half of b, second half of b\n")
  end)

  for schedule, others in pairs({ alone = "long", timed = "timed" }) do
    it(("that are marked %s never run beside one marked %s"):format(schedule, others), function()
      local HOLDS = '\nit("holds", function() assert(os.execute([[cd "$SPECS"; mkdir x && sleep 0.3 && rmdir x]])) end)'
      local line = tally({ "-- schedule: " .. schedule .. HOLDS, "-- schedule: " .. others .. HOLDS })
      assert.equal("2 passed, 0 failed, 0 skipped", line)
    end)
  end

  it("can be interrupted, although they run in the background", function()
    local source = [[it("has SIGINT", function() assert.equal("signal", select(2, os.execute("kill -INT $$"))) end)]]
    assert.equal("1 passed, 0 failed, 0 skipped", (tally({ source })))
  end)
end)
