-- schedule: alone
local expect = require("support.expect")
local job = require("support.job")
local process = require("support.process")
local lk = require("lockstep")
local dist = lk.dist

local IN_EXECUTE = process.under_tsan and "in code that cannot be interrupted" or "in execute at "

describe("a slow rank", function()
  it("is reported once, with its place in Lua, and is no error", function()
    local folder <close> = process.folder()
    local result = process.shell("lockstep run -n 8 --device cpu --slow-after 0.3 s.lua 2>err", [[
      local lk = require("lockstep")
      local function told() return io.open("err"):read("a"):find("still waiting") end
      local function spin() repeat local n = 0 while n < 3e7 do n = n + 1 end until told() end
      local delays = {
        function() spin() end,
        function() coroutine.wrap(function() coroutine.resume(coroutine.create(spin)) end)() end,
        function() repeat lk.sleep(1) until told() end,
        function() os.execute("until grep -q waiting err; do sleep 0.1; done") end,
        function() coroutine.wrap(function() repeat lk.sleep(1) until told() end)() end,
      }
      local function own_hook() end
      io.open("ready", "a"):write(lk.dist.rank()):close() -- a barrier could itself be slow
      while #io.open("ready"):read("a") < 8 do lk.sleep(0.01) end
      debug.sethook(own_hook, "", 1000000)
      if delays[lk.dist.rank()] then delays[lk.dist.rank()]() end
      assert(debug.gethook() == own_hook)
      lk.dist.all_reduce(lk.ones({ 4 }))
    ]], { folder = folder })
    local said = process.read_file(folder.path .. "/err")
    assert.equal(0, result.status, said)
    assert.equal(1, select(2, said:gsub("still waiting", "")))
    expect.contains(said, "lockstep: still waiting after 0.3 s for ranks 1-5 (the timeout is 600 s):\n",
      "ranks 0, 6-7: waiting for ranks 1-5 in all_reduce(float32 [4], op = sum) at s.lua:17\n",
      "rank 1: has not arrived; running at s.lua:3 (function 'spin'), called from s.lua:5",
      "rank 2: has not arrived; running at s.lua:3, resumed from s.lua:6, resumed from s.lua:6",
      "rank 3: has not arrived; in sleep at s.lua:7", "rank 4: has not arrived; " .. IN_EXECUTE,
      "rank 5: has not arrived; in sleep at s.lua:9, resumed from s.lua:9")
  end)

  it("is found behind a chain of waits, and the timeout adds the last collectives #device", function()
    local result = job.attempt(3, function(rank, _, device)
      local t = dist.all_reduce(lk.ones({ 7 }, { device = device }))
      lk.synchronize()
      dist.barrier()
      dist.init({ timeout = 0.5 })
      lk.sleep(rank == 2 and 100 or 0)
      dist.recv(t, rank + 1):tolist()
    end, { timeout = 30 })
    assert.equal(1, result.status)
    assert.equal(1, select(2, result.stderr:gsub("timeout: ", "")), result.stderr)
    expect.contains(result.stderr, "timeout: waited more than 0.5 s for rank 2:\n  rank 2: has not arrived; in sleep",
      "last collectives:\n  rank 2:\n", " all_reduce(float32 [7]")
    -- Both time out together, so rank 0 may have given up by the time that rank 1 looks.
    expect.contains(result.stderr:gsub("gave up ", ""), "rank 0: waiting for rank 1 in recv(")
  end)

  it("is found behind a rank whose own wait has just timed out", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/store"
    local result = job.attempt(3, function(rank)
      local store = dist.FileStore(path)
      dist.barrier()
      if rank ~= 1 then
        store:wait({ rank == 0 and "rank 1 gave up" or "never" })
      end
      dist.init({ timeout = 0.1 })
      local _, problem = pcall(dist.recv, lk.ones({}), rank + 1)
      if rank == 1 then
        store:set("rank 1 gave up", "")
        store:wait({ "never" })
      end
      error(problem, 0)
    end, { timeout = 30 })
    expect.contains(result.stderr, "rank 0 failed", "timeout: waited more than 0.1 s for rank 2:")
  end)

  it("that is frozen is named all the same", function()
    local result = job.attempt(2, function(rank)
      dist.barrier()
      dist.init({ timeout = 0.3 })
      os.execute(rank == 1 and "kill -STOP $PPID" or "true")
      dist.barrier()
    end, { timeout = 30 })
    expect.contains(result.stderr, "0.3 s for rank 1:", "rank 1: has not arrived; no answer")
  end)
end)

describe("SIGUSR1 to the launcher", function()
  it("prints where the ranks are", function()
    local folder <close> = process.folder()
    local result = process.shell("lockstep run -n 3 --device cpu s.lua 2>err", [[
      local lk = require("lockstep")
      lk.dist.barrier()
      if lk.dist.rank() == 0 then
        local launcher = io.open("/proc/self/stat"):read("a"):match("%) %a (%d+)")
        os.execute(("until grep -q 'ranks 1-2: waiting' err; do kill -USR1 %s; sleep 0.1; done"):format(launcher))
      end
      lk.dist.all_reduce(lk.ones({ 2 }))
    ]], { folder = folder })
    local said = process.read_file(folder.path .. "/err")
    assert.equal(0, result.status, said)
    expect.contains(said, "lockstep: where the ranks are:\n  rank 0: has not arrived; " .. IN_EXECUTE,
      "ranks 1-2: waiting for rank 0 in all_reduce(", "last collectives:", "#1 barrier() at ")
  end)

  it("disturbs nothing, however often it comes", function()
    local result = job.on_ranks(2, function(rank)
      local own, launcher = process.ids()
      local _ <close> = io.popen(("while kill -USR1 %s %s; do sleep 0.005; done 2>&-"):format(launcher, own))
      local function deep(depth)
        return depth == 0 and coroutine.yield(#("x"):rep(1e5)) or 1 + deep(depth - 1)
      end
      local start = lk.time()
      repeat
        local resume = coroutine.wrap(deep)
        assert.same({ 1e5, 5001 }, { resume(5000), resume(1) })
        assert.is_false(pcall(coroutine.wrap(error)))
        local before = lk.time()
        lk.sleep(0.01 * rank)
        assert.is_true(lk.time() - before >= 0.01 * rank)
        local done = dist.all_reduce(lk.tensor({ 1, lk.time() - start > 1.5 and 1 or 0 })):tolist()
        assert.equal(2, done[1])
      until done[2] > 0
      os.exit(0) -- closing the pipe would wait for ever
    end)
    assert.is_true(select(2, result.stderr:gsub("where the ranks are", "")) > 1)
  end)
end)
