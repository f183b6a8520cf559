-- A wrong count would let a broken commit pass.
local expect = require("support.expect")
local process = require("support.process")
local shell = require("project.shell")

local BUILD = process.lockstep:match("^(.*)/bin/")

--- Runs the sources as the spec files of the folder $SPECS, by `commands` or else in one run. CTest keeps its logs
--- there too, apart from those of the run that this spec is part of. Returns the closing line, and the whole result.
local function tally(sources, commands, tests)
  local folder <close> = process.folder()
  for index, source in ipairs(sources) do
    folder.write(index .. "_spec.lua", source)
  end
  folder.write("CTestTestfile.cmake", tests or ("include([==[%s/tests/specs.cmake]==])"):format(BUILD))
  local env = { LOCKSTEP_BUILD_DIR = folder.path, CMAKE_BUILD_PARALLEL_LEVEL = 2, SPECS = folder.path }
  local result = shell({ "specs" }, (commands or 'run_specs title cpu "$SPECS"') .. "\nfinish_tally", { env = env })
  return result.stdout:match("([^\n]*)\n$"), result
end

local PASSES = 'it("passes", function() assert.is_true(true) end)\n'

describe("the closing line of a test run", function()
  it("sums the runs, and counts a pending spec as skipped", function()
    local line, result = tally({ PASSES, PASSES .. 'it("waits", function() pending("no GPU") end)' },
      'run_specs one cpu "$SPECS/1_spec.lua"; run_specs two cpu "$SPECS/2_spec.lua"')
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
      assert.matches("FAILED:%s+%d+ %- cpu:%S+/1_spec.lua ", result.stdout)
      assert.equal(1, result.status)
    end)
  end

  it("counts a file that hangs as a failure", function()
    local line, result = tally({ 'it("hangs", function() os.execute("sleep 100") end)' },
      'TMPDIR=$SPECS LOCKSTEP_SPEC_SECONDS=1 run_specs title cpu "$SPECS"')
    assert.equal("0 passed, 1 failed, 0 skipped", line)
    expect.contains(result.stdout, "1_spec.lua (Timeout)")
  end)

  it("counts a sanitizer's report from a process that a spec expects to fail", function()
    local line, result = tally({ [[it("expects a failure", function()
      local compile = 'cc -fsanitize=undefined -fno-sanitize-recover -o "$SPECS/a.out" -x c -'
      assert(os.execute('echo "int main(int n, char **words) { return 1 << 40 * n; }" | ' .. compile))
      assert.is_nil(os.execute('"$SPECS/a.out"'))
    end)]] })
    assert.equal("1 passed, 1 failed, 0 skipped", line)
    expect.contains(result.stdout, "runtime error: shift exponent")
  end)

  it("counts each device spec again on the simulator, or as skipped if there is none", function()
    local source = PASSES .. ([[
      it("is on a device #@", function() assert(os.getenv("LOCKSTEP_TEST_DEVICE")) end)
      it("has its plug-in #@", function()
        assert.equal(os.getenv("LOCKSTEP_TEST_DEVICE") == "cuda", os.getenv("LOCKSTEP_CUDA_PLUGIN") == "some.so")
      end)
    ]]):gsub("@", "device") -- or this file would seem to have that tag
    local found = process.read_file(BUILD .. "/tests/specs.cmake")
    for simulator, line in pairs({ ["some.so"] = "5 passed, 0 failed, 0", [""] = "3 passed, 0 failed, 2" }) do
      local tests = found:gsub("set%(simulator [^\n]*", ('set(simulator "%s")'):format(simulator))
      assert.equal(line .. " skipped", (tally({ source }, [[run_specs title 'cpu|cuda' "$SPECS"]], tests)))
    end
  end)

  it("fails when nothing ran", function()
    local line, result = tally({ PASSES }, 'run_specs title cpu --filter nothing "$SPECS"')
    assert.equal("0 passed, 1 failed, 0 skipped", line)
    assert.equal(1, result.status)
  end)

  it("counts a wrong option or path as one failure", function()
    local commands = 'run_specs title cpu --no-such-option "$SPECS"; run_specs title cpu "$SPECS" "$SPECS/absent"'
    assert.equal("0 passed, 2 failed, 0 skipped", (tally({ PASSES, PASSES }, commands)))
  end)
end)

describe("the files of a test run", function()
  it("are chosen and filtered by busted's options", function()
    local tagged = 'it("is chosen #this", function() end) it("is not", error)'
    local commands = [[run_specs title cpu --tags this --filter-out "; ['] x" --exclude-pattern ^3 "$SPECS"]]
    assert.equal("2 passed, 0 failed, 0 skipped", (tally({ tagged, tagged, "it(", PASSES }, commands)))
  end)

  it("run side by side", function()
    local MEETS = [[it("meets the other", function()
      assert(os.execute('touch "$SPECS/@"; until test -e "$SPECS/a" -a -e "$SPECS/b"; do sleep 0.01; done'))
    end)]]
    local line = tally({ (MEETS:gsub("@", "a")), (MEETS:gsub("@", "b")) })
    assert.equal("2 passed, 0 failed, 0 skipped", line)
  end)

  for schedule, others in pairs({ alone = "long", timed = "timed" }) do
    it(("that are marked %s never run beside one marked %s"):format(schedule, others), function()
      local HOLDS = '\nit("holds", function() assert(os.execute([[cd "$SPECS"; mkdir x && sleep 0.3 && rmdir x]])) end)'
      local line = tally({ "-- schedule: " .. schedule .. HOLDS, "-- schedule: " .. others .. HOLDS })
      assert.equal("2 passed, 0 failed, 0 skipped", line)
    end)
  end

  it("can be interrupted", function()
    local source = [[it("has SIGINT", function() assert.equal("signal", select(2, os.execute("kill -INT $$"))) end)]]
    assert.equal("1 passed, 0 failed, 0 skipped", (tally({ source })))
  end)
end)
