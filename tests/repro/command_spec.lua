-- schedule: timed
-- `lockstep repro` on files of a user's own.
local expect = require("support.expect")
local process = require("support.process")
local lk = require("lockstep")

local TEMPLATE = [[
local lk = require "lockstep"
local dist = lk.dist
return lk.repro {
  title = "A bug", ranks = %d, expect = %q,
  faulty = function() %s end,
  right = function() %s end,
}
]]

local function source(case)
  return TEMPLATE:format(case.ranks or 1, case.expect or "boom", case.faulty or "error('boom')", case.right or "")
end

local function repro(text, ...)
  local folder <close> = process.folder()
  folder.write("my bug.lua", text)
  return process.run({ process.lockstep, "repro", "my bug.lua", ... }, { cwd = folder.path })
end

local function ends(status, result, ...)
  expect.contains(result.output, ...)
  assert.equal(status, result.status)
end

describe("lockstep repro FILE", function()
  it("runs each side as a job of its own, and shows what it printed", function()
    local result = repro(source({
      ranks = 3,
      faulty = "left = true; assert(dist.rank() ~= 2, 'boom'); dist.barrier()",
      right = "assert(not left); print(#dist.all_gather_object(1), dist.device())",
    }))
    ends(0, result, "A bug", "failed as expected", "rank 2 failed: my bug.lua:5: boom", "[2] 3\tcpu", "\nReproduced.")
  end)

  it("fails when the faulty side succeeds", function()
    ends(1, repro(source({ faulty = "print('boom')" })), "faulty side succeeded, but should have", "NOT reproduced")
  end)

  it("fails when the faulty side fails in another way", function()
    ends(1, repro(source({ faulty = "error('bang')" })), 'its report lacks the expected "boom"', "bang")
  end)

  it("fails when the right side fails", function()
    ends(1, repro(source({ right = "error('boom')" })), "failed as expected", "right side failed, but should have")
  end)

  it("takes `expect` as plain text", function()
    ends(0, repro(source({ expect = "(1%) [a", faulty = "error('at (1%) [a')" })), "Reproduced.")
    ends(1, repro(source({ expect = "b..m" })), "lacks the expected")
  end)

  it("finds `expect` only in the failure report", function()
    for ranks = 1, 2 do
      local faulty = [[print("boom") io.stderr:write("lockstep: rank 0 failed: boom\n") error("bang") --[=[boom]=] ]]
      ends(1, repro(source({ ranks = ranks, faulty = faulty })), "lacks the expected")
    end
    ends(1, repro(source({ expect = "my bug" })), "lacks the expected")
    ends(0, repro(source({ expect = "my bug.lua:5" })), "Reproduced.")
  end)

  it("can expect a job that fails without an error", function()
    ends(0, repro(source({ ranks = 2, expect = "status 3", faulty = "os.exit(3)" })), "Reproduced.")
    local killed = "if dist.rank() == 1 then os.execute('kill -KILL $PPID') end dist.barrier()"
    ends(0, repro(source({ ranks = 2, expect = "SIGKILL", faulty = killed })), "Reproduced.")
  end)

  it("keeps the report after a flood of output", function()
    local result = repro(source({ faulty = "for i = 1, 30000 do print(('x'):rep(99), i) end error('boom')" }))
    ends(0, result, "x\t30000\n", "Reproduced.")
    assert.is_true(#result.output < 10000)
  end)

  it("lets a file require its neighbours, and refers to it by any name", function()
    local folder <close> = process.folder()
    folder.write("helper.lua", "return function() error('boom') end")
    folder.write("bug", "local helper = require 'helper' " .. source({ faulty = "helper()" }))
    ends(0, process.run({ process.lockstep, "repro", folder.path .. "/bug" }), "Reproduced.")
    ends(0, process.run({ process.lockstep, "repro", "bug" }, { cwd = folder.path }), "Reproduced.")
  end)

  it("names what is wrong with a malformed file", function()
    for text, cause in pairs({
      [""] = "must end with `return lk.repro { ... }`, but it returns nil",
      ["return { title = 'A bug' }"] = "but it returns a table",
      ["return return"] = "my bug.lua:1: unexpected symbol",
      ["error('early')"] = "my bug.lua:1: early",
      ["os.exit(0)"] = "calls os.exit",
      [string.dump(function() end)] = "binary chunk",
      [source({ ranks = 0 })] = "my bug.lua:3: repro: ranks must be an integer from 1",
    }) do
      ends(1, repro(text), "lockstep: my bug.lua is not a valid reproduction: ", cause)
    end
  end)
end)

describe("a side that does not end", function()
  local SPIN = [[io.open("pid", "w"):write(io.open("/proc/self/stat"):read("n")):close() while true do end]]

  local function has_ended(folder)
    local stat = ("/proc/%s/stat"):format(process.read_file(folder.path .. "/pid"))
    for _ = 1, 200 do
      local file <close> = io.open(stat)
      if not file or (file:read("a") or ") Z"):find("%) Z") then
        return true
      end
      lk.sleep(0.05)
    end
    return false
  end

  it("is stopped at the time limit, which is no reproduction", function()
    local folder <close> = process.folder()
    folder.write("bug.lua", source({ faulty = "io.stderr:write('boom') " .. SPIN }))
    local result = process.run({ process.lockstep, "repro", "--timeout", "3", "bug.lua" }, { cwd = folder.path })
    ends(1, result, "faulty side was stopped at the time limit of 3 s")
    assert.is_true(has_ended(folder))
  end)

  it("ends with the command", function()
    local folder <close> = process.folder()
    folder.write("bug.lua", source({ faulty = SPIN }))
    local line = '"$0" repro bug.lua & until test -s pid; do sleep 0.05; done; kill -TERM $!; wait $!'
    assert.equal(128 + 15, process.run({ "sh", "-c", line, process.lockstep }, { cwd = folder.path }).status)
    assert.is_true(has_ended(folder))
  end)

  it("is reported by the ranks that wait for it", function()
    local hang = "dist.init({ timeout = 0.2 }) lk.sleep(100 * dist.rank()) dist.barrier()"
    ends(0, repro(source({ ranks = 2, expect = "timeout", faulty = hang })), "rank 1", "Reproduced.")
  end)
end)

describe("lockstep repro's command line", function()
  it("is refused with status 2 when it is wrong", function()
    for _, case in ipairs({
      { "there is no reproduction 'gradient-cont'; did you mean 'f1-gradient-count'?", "gradient-cont" },
      { "absent.lua: No such file", "absent.lua" },
      { "is a directory", "./tests" },
      { "not both", "f1", "--all" },
      { "too many arguments", "f1", "f2" },
      { "unknown option '--al'", "--al" },
      { "cpu", "f1", "--device", "tpu" },
      { "--timeout must be a positive number", "f1", "--timeout", "0" },
    }) do
      ends(2, process.run({ process.lockstep, "repro", table.unpack(case, 2) }), case[1])
    end
  end)

  it("says why a GPU cannot be had, before it runs anything", function()
    local words = { process.lockstep, "repro", "f1", "--device", "cuda" }
    local result = process.run(words, { env = { LOCKSTEP_CUDA_PLUGIN = "/absent.so" } })
    ends(1, result, "/absent.so")
    assert.equal("", result.stdout)
  end)
end)

describe("lk.repro", function()
  local function define(changes)
    local fields = { title = "A bug", faulty = error, expect = "boom", right = print }
    for name, value in pairs(changes) do
      fields[name] = value or nil
    end
    return lk.repro(fields)
  end

  it("needs one rank unless it is told otherwise", function()
    assert.same({ 1, 2 }, { define({}).ranks, define({ ranks = 2.0 }).ranks })
  end)

  it("names a field that is missing, wrong or unknown", function()
    for _, name in ipairs({ "title", "faulty", "expect", "right" }) do
      expect.raises(function() define({ [name] = false }) end, ("repro: the field '%s' is missing"):format(name))
      expect.raises(function() define({ [name] = 1 }) end, name .. " must be a")
    end
    expect.raises(function() define({ expect = "" }) end, "not blank")
    expect.raises(function() define({ expects = "x" }) end, "did you mean 'expect'")
    expect.raises(function() lk.repro() end, "must be a table, got nil")
  end)
end)
