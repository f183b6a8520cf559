-- Whether a captured function is replayed or not, the script must get what ordinary calls would give it.
local capture = require("backends.capture")
local expect = require("support.expect")
local gpu = require("backends.gpu")
local job = require("support.job")
local process = require("support.process")
local lk = require("lockstep")
local nn, optim = lk.nn, lk.optim

local CALLS = 12

local function list_of(count, make)
  local list = {}
  for i = 1, count do
    list[i] = make and make(i) or i
  end
  return list
end

--- `make()` returns a function that gives a number, and one that is called with i after the ith call. The captured
--- function computes with that number. Returns how often its Lua ran.
local function runs_of(make)
  return (capture.compare(function(wrap)
    local read, between = make()
    local one, results = lk.ones({}, { device = "cuda" }), {}
    local step = wrap(function()
      return one * read()
    end)
    for i = 1, CALLS do
      results[i] = step()
      local _ = between and between(i)
    end
    return results
  end))
end

local function midway(change)
  return function(i)
    local _ = i == CALLS // 2 and change()
  end
end

local function in_environment(environment, text)
  return assert(load(text, "=script", "t", setmetatable(environment, { __index = _G })))
end

local function scheduled()
  local optimizer = optim.SGD({ nn.Parameter(lk.ones({}, { device = "cuda" })) })
  optimizer:step()
  return optim.lr_scheduler.ExponentialLR(optimizer, 0.5), optimizer
end

describe("lk.capture #device", function()
  local on_cuda = gpu.spec_makers(it, pending)

  for name, make in lk.pairs({
    ["an entry of a long list"] = function()
      local list = list_of(5000)
      return function() return list[4000] end, midway(function() list[4000] = -1 end)
    end,
    ["the length of a long list"] = function()
      local list = list_of(5000)
      return function() return #list end, midway(function() list[5001] = 0 end)
    end,
    ["one of thousands of tables"] = function()
      local rows = list_of(3000, function(i) return { { i } } end)
      return function() return rows[2999][1][1] end, midway(function() rows[2999][1][1] = -1 end)
    end,
    ["a table that only C reads"] = function()
      local rows = { { 1, 2 }, { 3, 4 } }
      return function() return lk.tensor(rows, { device = "cuda" }):sum() end, midway(function() rows[2][1] = 9 end)
    end,
    ["an inherited field"] = function()
      local defaults = { gain = 2 }
      local settings = setmetatable({}, { __index = setmetatable({}, { __index = defaults }) })
      return function() return settings.gain end, midway(function() defaults.gain = 3 end)
    end,
    ["a metatable"] = function()
      local settings = {}
      return function() return settings.gain or 1 end,
        midway(function() setmetatable(settings, { __index = { gain = 3 } }) end)
    end,
    ["a key"] = function()
      local key = { gain = 2 }
      local set = { [key] = true }
      return function() return next(set).gain end, midway(function() key.gain = 3 end)
    end,
    ["the sign of a zero"] = function()
      local settings = { zero = 0.0 }
      return function() return 1 / settings.zero end, midway(function() settings.zero = -0.0 end)
    end,
    ["a global"] = function()
      local globals = { gain = 2 }
      return in_environment(globals, "return gain"), midway(function() globals.gain = 3 end)
    end,
    ["a global that was nil"] = function()
      local globals = {}
      return in_environment(globals, "return gain or 1"), midway(function() globals.gain = 3 end)
    end,
    ["a global with a long name"] = function()
      local globals, long = {}, ("gain"):rep(20)
      return in_environment(globals, ("return %s or 1"):format(long)), midway(function() globals[long] = 3 end)
    end,
    ["a global whose name is computed"] = function()
      local globals = { gain = 2 }
      return in_environment(globals, "return rawget(_ENV, 'ga' .. 'in')"), midway(function() globals.gain = 3 end)
    end,
    ["a module that it requires"] = function()
      package.loaded["a script's settings"] = { gain = 2 }
      return function() return require("a script's settings").gain end,
        midway(function() package.loaded["a script's settings"].gain = 3 end)
    end,
    ["what a coroutine that it makes reads"] = function()
      local settings = { inner = { gain = 2 } }
      return function() return coroutine.wrap(function() return settings.inner.gain end)() end,
        midway(function() settings.inner.gain = 3 end)
    end,
    ["what a gradient's hook reads"] = function()
      local weight, gain = nn.Parameter(lk.ones({}, { device = "cuda" })), 2
      weight:register_hook(function(grad) return grad * gain end)
      return function()
        weight.grad = nil;
        (weight * 1):backward()
        return weight.grad
      end, midway(function() gain = 3 end)
    end,
    ["a schedule's position"] = function()
      local schedule = scheduled()
      return function() return schedule.last_epoch end, midway(function() schedule:step() end)
    end,
  }) do
    on_cuda(("is replayed until %s changes, and again afterwards"):format(name), function()
      assert.is_true(runs_of(make) <= 5)
    end)
  end

  for name, make in lk.pairs({
    ["a data set that grows"] = function()
      local state = { gain = 2, rows = list_of(200000) }
      return function() return state.gain end, function(i) table.insert(state.rows, i) end
    end,
    ["a short list of losses that grows"] = function()
      local state = { gain = 2, losses = {} }
      return function() return state.gain end, function(i) state.losses[i] = i end
    end,
    ["other globals"] = function()
      local globals = { gain = 2, log = false }
      return in_environment(globals, "if log then print(step) end return gain, 'step'"), function(i)
        globals.step, globals["loss" .. i] = i, i
      end
    end,
    ["a variable of a function that it does not call"] = function()
      local step = 0
      local tools = { gain = function() return 2 end, report = function() return step end }
      return function() return tools.gain() end, function(i) step = i end
    end,
    ["its own locals and tables"] = function()
      return function()
        local total, parts = 0, {}
        lk.no_grad(function()
          total, parts[1] = total + 1, 5
        end)
        return total + parts[1]
      end
    end,
    ["the fields of a schedule that it steps"] = function()
      local schedule = scheduled()
      return function() return schedule:step() or 1 end
    end,
  }) do
    on_cuda(("is replayed whatever happens to %s"):format(name), function()
      assert.equal(2, runs_of(make))
    end)
  end

  for name, make in lk.pairs({
    ["a count that it branches on"] = function()
      local calls = 0
      return function()
        calls = calls + 1
        return calls == 7 and 6 or 0
      end
    end,
    ["a count in a field"] = function()
      local state = { calls = 0 }
      return function()
        state.calls = state.calls + 1
        return state.calls
      end
    end,
    ["a count in a global"] = function() return in_environment({}, "calls = (calls or 0) + 1; return calls") end,
    ["the position of a schedule that it steps"] = function()
      local schedule = scheduled()
      return function() return schedule:step() or schedule.last_epoch end
    end,
    ["a schedule's state"] = function()
      local schedule = scheduled()
      return function() return schedule:state_dict().last_epoch end, function() schedule:step() end
    end,
    ["a wrapped coroutine"] = function()
      return coroutine.wrap(function()
        for i = 1, CALLS do coroutine.yield(i) end
      end)
    end,
    ["a coroutine"] = function()
      local thread = coroutine.create(function()
        for i = 1, CALLS do coroutine.yield(i) end
      end)
      return function() return (select(2, coroutine.resume(thread))) end
    end,
    ["an iterator that is written in C"] = function()
      local digits = ("314159265358"):gmatch(".")
      return function() return tonumber(digits()) end
    end,
    ["a file"] = function()
      local file = io.tmpfile()
      file:write(table.concat(list_of(CALLS), " ")):seek("set")
      return function() return (select(2, pcall(file.read, file, "n"))) end
    end,
    ["a table that is too large to compare"] = function()
      local list = list_of(10001)
      return function() return list[10001] end, midway(function() list[10001] = -1 end)
    end,
  }) do
    on_cuda(("makes ordinary calls of a function that uses %s"):format(name), function()
      assert.equal(CALLS, runs_of(make))
    end)
  end

  on_cuda("repeats assignments, each with a tensor of its own", function()
    assert.is_true(capture.compare(function(wrap)
      local seen, state, latest, summary, is_done = {}, {}, nil, nil, false
      local step = wrap(function(x)
        local y = x * (latest and 2 or 3)
        latest, state.latest, summary, is_done = y, y + 1, { total = y:sum() }, true
        return y
      end)
      for i = 1, 2 * CALLS do
        local y = step((capture.batch(i, "cuda")))
        seen[i] = { latest, state.latest, summary, is_done, rawequal(y, latest) }
        summary, is_done, latest = nil, false, i ~= CALLS and latest or nil
      end
      return seen
    end) <= 6)
  end)

  on_cuda("puts no copy in the place of what an assigned table holds from outside", function()
    local weight, settings, summary = nn.Parameter(lk.ones({}, { device = "cuda" })), {}, nil
    for _, held in ipairs({ weight, settings }) do
      local step = lk.capture(function() summary = { weight * 2, held } end)
      for _ = 1, 5 do
        step()
        assert.is_true(rawequal(held, summary[2]))
        summary = nil
      end
    end
  end)

  on_cuda("misses no read while the script is interrupted", function()
    job.on_ranks(1, function(_, _, device)
      local one, settings = lk.ones({}, { device = device }), { a = { b = { gain = 0 } } }
      -- This is the signal with which the shell and the watchdog reach a script.
      os.execute("(while kill -URG $PPID; do :; done) >/dev/null 2>&1 &")
      for round = 1, 100 do
        local step, count_runs = capture.counted(function() return one * settings.a.b.gain end)
        for call = 1, 4 do
          settings.a.b.gain = call < 4 and round or -round
          expect.equal(settings.a.b.gain, step())
        end
        assert.equal(3, count_runs())
      end
    end)
  end)

  on_cuda("keeps right a list that the function adds to, and the result before the last", function()
    capture.compare(function(wrap)
      local losses, seen, last, before_last = {}, {}, nil, nil
      local add, shift = wrap(function(x) losses[#losses + 1] = x:sum() end), wrap(function(x)
        before_last, last = last, x:sum()
      end)
      for i = 1, CALLS do
        add((capture.batch(i, "cuda")))
        shift((capture.batch(i, "cuda")))
        seen[i], before_last = before_last, nil
      end
      return { losses, seen }
    end)
  end)

  on_cuda("leaves the environment, the library's objects and the script's hook as they were, even after an error",
    function()
      local schedule = scheduled()
      local globals, class = { schedule = schedule }, getmetatable(schedule)
      local fn = in_environment(globals, "local fields = 0; for _ in pairs(schedule) do fields = fields + 1 end\n"
        .. "assert(fields > 3 and getmetatable(schedule) == ...); return schedule.last_epoch + {}")
      lk.ones({}, { device = "cuda" })
      local function hook() end
      debug.sethook(hook, "l")
      local _, message = pcall(lk.capture(function() return fn(class) end))
      local found = debug.gethook()
      debug.sethook()
      expect.contains(message, "script:2: attempt to perform arithmetic on a table value")
      assert.same({ hook, 0 }, { found, rawget(schedule, "last_epoch") })
      assert.is_true(rawequal(globals, select(2, debug.getupvalue(fn, 1))) and getmetatable(schedule) == class)
    end)

  on_cuda("says once why it replays nothing", function()
    local result = job.on_ranks(1, function(_, _, device)
      local x, calls, factor, rows = lk.ones({}, { device = device }), 0, 0, {}
      for i = 1, 10001 do rows[i] = i end
      for _, fn in ipairs({
        function()
          calls = calls + 1; return x * calls
        end,
        function() return x * factor end,
        function() return x * os.time() end,
        function() return x * lk.time() end,
        function() return x * #rows end,
      }) do
        local captured = lk.capture(fn)
        for i = 1, 70 do
          factor = i
          captured()
        end
      end
      expect.equal(70, calls)
    end)
    expect.contains(result.stderr, "none of the last 32 calls could be replayed: the function changes calls; do that",
      "replayed: factor had changed", "its calls are ordinary ones, since it calls os.time", "it calls lk.time",
      "it reads rows, a table of more than 10000 entries")
    assert.equal(5, select(2, result.stderr:gsub("warning", "")))
  end)

  on_cuda("is replayed once a long run of changes has ended", function()
    local factor, one = 0, lk.ones({}, { device = "cuda" })
    local step, count_runs = capture.counted(function() return one * factor end)
    for i = 1, 100 do
      factor = math.min(i, 50)
      expect.equal(factor, step())
    end
    assert.is_true(count_runs() < 70)
  end)

  on_cuda("reads no bytecode", function()
    local folder <close> = process.folder()
    local result = process.run({ process.lockstep, folder.write("script.lua", [[
      string.dump = nil
      local lk = require "lockstep"
      x = lk.ones({}, { device = "cuda" })
      local step = lk.capture(function() x:add_(x) end)
      for _ = 1, 4 do step() end
      print(x:item(), package.loaded["lockstep.bytecode"])
    ]]) })
    assert.equal("16.0\tnil\n", result.output)
  end)
end)
