-- schedule: timed
local expect = require("support.expect")
local process = require("support.process")

local RUN = "lockstep run -n 2 --device cpu "

describe("a slow reader", function()
  -- Far more than the launcher keeps, so rank 0 blocks while rank 1 waits for it.
  local FLOOD = [[
    local lk = require("lockstep")
    lk.dist.barrier()
    lk.dist.init({ timeout = 1 })
    for step = 1, 160 do
      if lk.dist.rank() == 0 then io[arg[1] ]:write(("%099d\n"):format(step):rep(1000)) end
      lk.dist.barrier()
    end
  ]]
  local COUNT = " | (sleep 2; tr -d '\\r' | uniq -c | awk '$1 == 1000 && $3 == NR { n++ } END { print n, NR }')"

  for name, line in pairs({
    ["standard output"] = "(" .. RUN .. "s.lua stdout; echo $? >&2)",
    ["standard error"] = "(" .. RUN .. "s.lua stderr 2>&1 >/dev/null; echo $? >&2)",
    ["a terminal"] = "(script -qec '" .. RUN .. "s.lua stdout' /dev/null; echo $? >&2)",
  }) do
    it(("of %s loses nothing and trips no timeout"):format(name), function()
      local result = process.shell(line .. COUNT, FLOOD)
      assert.same({ "160 160\n", "0\n" }, { result.stdout, result.stderr })
    end)
  end

  it("does not delay the end of a failed job's ranks, or its report", function()
    local result = process.shell(RUN .. "s.lua 2>err | (until grep -q boom err; do sleep 0.05; done; wc -l)", [[
      io.write(("line\n"):rep(100000))
      require("lockstep").dist.barrier()
      error("boom")
    ]])
    assert.equal("200000\n", result.stdout)
  end)

  it("does not keep a launcher that was told to stop", function()
    local result = process.shell("(" .. RUN .. "s.lua; echo $? >done) | until cat done 2>&-; do sleep 0.05; done", [[
      io.write(("line\n"):rep(100000))
      local launcher = io.open("/proc/self/stat"):read("a"):match("%) . (%d+)")
      if require("lockstep").dist.rank() == 0 then os.execute("kill " .. launcher) end
    ]])
    expect.contains(result.stderr, "stopped by SIGTERM")
  end)

  it("that leaves ends the job", function()
    local line = "env --default-signal=PIPE " .. RUN .. "s.lua | head -n 1"
    local result = process.shell(line, "while true do print(1) end")
    assert.matches("^%[%d%] 1\n$", result.stdout)
  end)
end)

describe("--log-dir", function()
  it("writes a file for each rank, with its output and its end, as well as the console", function()
    local folder <close> = process.folder()
    local result = process.shell(RUN .. "--log-dir logs/a s.lua", [[
      local dist = require("lockstep").dist
      print("out " .. dist.rank()) io.stderr:write("err\n")
      dist.barrier()
      assert(dist.rank() == 0, "boom")
    ]], { folder = folder })
    expect.contains(result.stdout, "[0] out 0\n", "[1] out 1\n")
    local first, second = process.read_file(folder.path .. "/logs/a/rank-0.log"),
      process.read_file(folder.path .. "/logs/a/rank-1.log")
    expect.contains(first, "out 0\n", "err\n")
    assert.is_nil(first:find("out 1") or first:find("boom"))
    expect.contains(second, "out 1\n", "err\n", "rank 1 failed: s.lua:4: boom\nstack traceback:")
  end)

  it("starts nothing if it cannot be written, and outlives a disk that fills", function()
    local result = process.shell(RUN .. "--log-dir s.lua s.lua", "print('ran')")
    assert.same({ 1, "lockstep: cannot write the log s.lua/rank-0.log: Not a directory\n" },
      { result.status, result.output })
    result = process.shell("ln -s /dev/full rank-1.log && " .. RUN .. "--log-dir . s.lua", "print('ran')")
    assert.equal(0, result.status)
    expect.contains(result.output, "[1] ran\n", "rank-1.log, so it ends here: No space left")
  end)
end)

describe("--max-restarts", function()
  local COUNTING = [[
    local dist, restarts = require("lockstep").dist, tonumber(os.getenv("LOCKSTEP_RESTART_COUNT"))
    dist.barrier()
    assert(restarts >= tonumber(arg[1]) or dist.rank() == 0, "attempt " .. restarts)
    dist.barrier()
    print("done after " .. restarts)
  ]]

  it("starts every rank again until the job succeeds, and injects a fault only once", function()
    local result = process.shell(RUN .. "--max-restarts 5 --fault kill:rank=0 s.lua 2", COUNTING)
    assert.equal(0, result.status)
    assert.matches("rank 0 died.*restart 1 of 5.*attempt 1.*restart 2 of 5%)\n$", result.stderr)
    expect.contains(result.stdout, "[0] done after 2", "[1] done after 2")
  end)

  it("gives up with the last cause", function()
    local result = process.shell(RUN .. "--max-restarts 1 s.lua 9", COUNTING)
    assert.equal(1, result.status)
    assert.matches("restart 1 of 1.*attempt 1\nstack traceback:\n[^\n]*\n$", result.stderr)
  end)

  it("does not restart after a signal", function()
    local result = process.shell("lockstep run --max-restarts 3 s.lua", [[
      os.execute("kill " .. io.open("/proc/self/stat"):read("a"):match("%) . (%d+)") .. "; sleep 10")
    ]])
    assert.same({ 143, "lockstep: stopped by SIGTERM\n" }, { result.status, result.stderr })
  end)
end)
