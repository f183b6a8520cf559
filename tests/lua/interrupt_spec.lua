-- schedule: timed
-- The program wraps some standard functions so that it can interrupt a script. No script should be able to tell.
local expect = require("support.expect")
local process = require("support.process")

local has_stock_lua = process.run({ "sh", "-c", "command -v lua5.4" }).status == 0
local beside_stock_lua = require("support.needs")(it, pending, has_stock_lua, "there is no lua5.4")

describe("the standard functions that the program wraps", function()
  beside_stock_lua("give the results and errors of stock Lua", function()
    local folder <close> = process.folder()
    folder.write("s.lua", [[
      local function show(fn) print(pcall(fn)) end
      local function closing(fn) return setmetatable({}, { __close = fn }) end
      local echo = coroutine.wrap(function(...) return coroutine.yield(select("#", ...), ...) end)
      show(function() return echo(nil, false, 3) end)
      show(function() return echo() end)
      show(function() echo() end)
      show(function() coroutine.wrap(error)("text") end)
      show(function() coroutine.wrap(error)(42) end)
      show(function() coroutine.wrap(error)() end)
      local function fails_twice() local _ <close> = closing(function() error("b") end) error("a") end
      show(function() coroutine.wrap(fails_twice)() end)
      show(function() local again again = coroutine.wrap(function() again() end) again() end)
      show(function() return select("#", coroutine.wrap(table.unpack)({}, 1, 5000)) end)
      show(function() coroutine.wrap(1) end)
      show(function() coroutine.resume("x") end)
      show(function() return coroutine.resume(coroutine.running()) end)
      local function nest() coroutine.wrap(nest)() end
      print(select(2, pcall(nest)):match("C stack.*"))
      local thread = coroutine.create(print)
      show(function() debug.sethook(thread, print, "lr", 7) return select(2, debug.gethook(thread)) end)
      show(function() debug.sethook(thread) return debug.gethook(thread) end)
      show(function() debug.sethook(print) end)
      show(function() return debug.gethook() end)
      show(os.execute)
      for _, command in ipairs({ "true", "exit 3", "kill -9 $$", {} }) do
        show(function() return os.execute(command) end)
      end
    ]])
    local stock = process.run({ "lua5.4", folder.path .. "/s.lua" })
    assert.equal(0, stock.status, stock.stderr)
    assert.equal(stock.stdout, process.run({ process.lockstep, folder.path .. "/s.lua" }).stdout)
  end)
end)

describe("an interrupt", function()
  it("keeps the hook of each coroutine, and passes every call and return on to it", function()
    local result = process.shell("lockstep s.lua", [[
      local lk = require("lockstep")
      local storm = io.popen("i=0; while [ $((i += 1)) -le 30000 ]; do kill -URG $PPID; done; touch over")
      local function leaf() end
      local function work(mask)
        local events = { call = 0, ["return"] = 0 }
        local function hook(event)
          events[event] = events[event] + (debug.getinfo(2, "f").func == leaf and 1 or 0)
        end
        debug.sethook(hook, mask)
        for _ = 1, 100 do leaf() end
        local found, found_mask, count = debug.gethook()
        assert(found == hook and found_mask == mask and count == 0)
        debug.sethook()
        assert(debug.gethook() == nil and events.call == 100 and events["return"] == (mask == "cr" and 100 or 0))
      end
      repeat
        work("c")
        coroutine.wrap(work)("cr")
        assert(not pcall(coroutine.wrap(error)))
        collectgarbage("step")
        assert(lk.ones({ 2 }):sum():item() == 2)
      until io.open("over")
      assert(storm:close())
    ]])
    assert.equal(0, result.status, result.stderr)
  end)

  it("finds a rank inside one of Lockstep's long calls, and names one in a read without its line", function()
    local result = process.shell("lockstep run -n 3 --device cpu --slow-after 0.1 s.lua 2>&1 | tee err", [[
      local lk = require("lockstep")
      local rank, store = lk.dist.rank(), lk.dist.FileStore("store")
      local function fetch() store:get("key") end
      if rank == 1 then
        io.open("1", "w"):close()
        coroutine.wrap(fetch)()
      elseif rank == 2 then
        io.popen("touch 2; until grep -qs 'still waiting' err; do sleep 0.05; done"):read("a")
        store:set("key", "value")
      else
        repeat lk.sleep(0.1) until io.open("1") and io.open("2")
      end
      lk.dist.barrier()
    ]])
    expect.contains(result.stdout, "rank 1: has not arrived; in get at s.lua:3, resumed from s.lua:6",
      "rank 2: has not arrived; in code that cannot be interrupted")
  end)
end)
