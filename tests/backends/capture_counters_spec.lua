-- A number that a captured function only counts in stands still in replays. Any other use of it gives ordinary calls.
local capture = require("backends.capture")
local expect = require("support.expect")
local gpu = require("backends.gpu")
local job = require("support.job")
local process = require("support.process")
local lk = require("lockstep")

local CALLS = 10

--- How each kind of number is declared, and how it is spelled.
local KINDS = {
  ["an upvalue"] = { "local n, m = 0, 0", "n", "m" },
  ["a global"] = { "n, m = 0, 0", "n", "m" },
  ["a field"] = { "local stats = { n = 0, m = 0 }", "stats.n", "stats.m" },
  ["a field of a field"] = { "state = { stats = { n = 0, m = 0 } }", "state.stats.n", "state.stats.m" },
}

local SCRIPT = [[
  local lk = require("lockstep")
  %s
  local one, two, limit, list = lk.ones({ 1 }, { device = "cuda" }), 2, 5, { 3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, [0] = 7 }
  local function peek() return N end
  local function bump() N = N + 1 end
  local function store(k) N = k; return k end
  local function first(a) return a end
  local hooked = lk.nn.Parameter(one * 1)
  hooked:register_hook(function(grad) return grad * N end)
  return function(flag)
    local x, y, five = one * 1, 1, 5
    %s
    return x * y
  end, peek
]]

--- Returns a step with this body, in which N and M are the numbers, and a function that gives N.
local function script(kind, body, is_stripped)
  local text = SCRIPT:format(kind[1], body):gsub("%f[%w][NM]%f[%W]", { N = kind[2], M = kind[3] })
  text = is_stripped and string.dump(assert(load(text)), true) or text
  return assert(load(text, "=script", "bt", setmetatable({}, { __index = _G })))()
end

--- Compares the results with those of uncaptured calls. Returns how often the Lua ran, and the count at the end.
local function outcome(make, ...)
  local arguments, count = table.pack(...), nil
  local runs = capture.compare(function(wrap)
    local fn, peek = make(table.unpack(arguments, 1, arguments.n))
    local step, results = wrap(fn), {}
    for i = 1, CALLS do results[i] = step() end
    count = peek()
    return results
  end)
  return runs, count
end

describe("lk.capture #device", function()
  local on_cuda = gpu.spec_makers(it, pending)

  for name, kind in lk.pairs(KINDS) do
    on_cuda(("replays a function that only counts in %s"):format(name), function()
      for body, count in lk.pairs({
        ["N = N + 1"] = 2,
        ["N = 1 + N"] = 2,
        ["N = N - 0.5"] = -1,
        ["N = N + five"] = 10,
        ["N = N + two; y = two"] = 4,
        ["N = N + list[3]"] = 8,
        ["N = N + x:size(1)"] = 2,
        ["N = N + first(3)"] = 6,
        ["N = (N + 8) % 7"] = 2,
        ["N = N + 1; M = M + 2"] = 2,
        ["for _ = 1, 3 do N = N + 1 end"] = 6,
        ["bump(); bump()"] = 4,
        ["lk.no_grad(function() N = N + 1 end)"] = 2,
        ["coroutine.wrap(function() bump(); coroutine.yield() end)()"] = 2,
        ["pcall(function() bump(); error('caught') end)"] = 2,
      }) do
        assert.same({ body, 2, count }, { body, outcome(script, kind, body) })
      end
    end)

    on_cuda(("makes ordinary calls of a function that changes %s and uses it"):format(name), function()
      for _, body in ipairs({
        "N = N + 1; if N % 4 == 0 then y = 2 end",
        "N = N + 1; if N == 3 then y = 2 end",
        "if N == 6 then y = 2 end; N = N + 1",
        "N = N + 1; y = list[N]",
        "N = N + 1; x = x * N",
        "local k = N + 1; N = k; y = k",
        "local k = N; N = k + 1; y = k",
        "N = N + 1; do return N end",
        "N = N + 1; y = peek()",
        "bump(); y = coroutine.wrap(peek)()",
        "bump(); hooked.grad = nil; (hooked * 1):sum():backward(); x = hooked.grad",
        "N = N + 1; M = M + N; y = M",
        "N = M + 1; M = N + 1",
        "N, M = M + 1, N + 2",
        "y = store(N + 1)",
        "y, N = N + 1, N + 1",
        "N = N + first(N + 1)",
        "if N < limit then N = N + 1 else N = 0; y = 2 end",
        "if N == 0 then N = 1 elseif N == 1 then N = 2 else N = 0; y = 2 end",
        "for _ = 1, N do y = y + 1 end; N = N + 1",
        "N = N + 1; y = #('' .. N)",
        "N = N + 1; x = lk.tensor({ N }, { device = 'cuda' })",
        "N = N + 1; if N == 2 then y = x:item() end", -- a capture would refuse this
      }) do
        assert.same({ body, CALLS }, { body, (outcome(script, kind, body)) })
      end
      assert.equal(CALLS, (outcome(script, kind, "local k = N + 1; N = k; y = k", true)))
    end)

    on_cuda(("stops replaying once another branch has used %s"):format(name), function()
      local fn, peek = script(kind, "if flag then y = N else N = N + 1 end")
      local step = lk.capture(fn)
      for _ = 1, 4 do step(false) end
      expect.equal({ 2 }, step(true))
      for _ = 1, 4 do step(false) end
      assert.equal(6, peek())
    end)

    on_cuda(("leaves a number in %s, and the collector running, after an error"):format(name), function()
      for body, count in lk.pairs({ ["N = N + 1; error('stop')"] = 1, ["N = N + nil"] = 0, ["y = {} + 1"] = 0 }) do
        local fn, peek = script(kind, body)
        assert.is_false(pcall(lk.capture(fn)))
        assert.same({ count, true }, { peek(), collectgarbage("isrunning") })
      end
    end)

    on_cuda(("shows a finalizer the number in %s"):format(name), function()
      local fn = script(kind, [[
        local seen = {}
        local class = { __gc = function() seen[type(N)] = true end }
        for _ = 1, 50 do setmetatable({}, class) end
        for _ = 1, 3000 do local _ = { 1, 2, 3, 4, 5, 6, 7, 8 } end
        collectgarbage()
        bump()
        do return seen end]])
      assert.same({ number = true }, lk.capture(fn)())
    end)
  end

  on_cuda("makes ordinary calls when a count is read by way of its table", function()
    for _, use in ipairs({ "y = rawget(stats, 'n')", "for _, v in pairs(stats) do y = y + v end",
      "y = tonumber((('n'):gsub('n', stats)))", "y = setmetatable({}, { __index = stats }).n",
      "for _, v in lk.pairs(stats) do y = y + v end" }) do
      assert.same({ use, CALLS, CALLS }, { use, outcome(script, KINDS["a field"], "N = N + 1; " .. use) })
    end
    assert.equal(CALLS, (outcome(script, KINDS["a global"], "N = N + 1; y = rawget(_ENV, 'n')")))
    local entry = { "local counts = { 0, 0 }", "counts[1]", "counts[2]" }
    assert.equal(CALLS, (outcome(script, entry, "N = N + 1; x = lk.tensor({ counts }, { device = 'cuda' })")))
    assert.equal(CALLS, (outcome(script, entry, "N = N + 1; y = table.unpack(counts)")))
    assert.same({ 3, 3 }, { outcome(script, entry, "N = N + 1") })
  end)

  on_cuda("makes ordinary calls when a layer reads the setting that the function changes", function()
    assert.equal(CALLS, (outcome(function()
      local layer, x = lk.nn.LeakyReLU(0.5), -lk.ones({ 2 }, { device = "cuda" })
      function layer:forward(input)
        self.negative_slope = self.negative_slope + 1
        return lk.nn.LeakyReLU.forward(self, input)
      end

      return function() return layer(x) end, function() end
    end)))
  end)

  on_cuda("keeps true a count in the state of an optimizer, which a checkpoint saves", function()
    local Counting = lk.optim.Optimizer:extend("Counting", { lr = 0.1 })
    local states = setmetatable({}, { __mode = "k" })
    function Counting.update(_, weights, gradient, state)
      if not states[state] then states[state], state.step = true, 0 end
      state.step = state.step + 1
      weights:sub_(gradient)
    end

    assert.equal(CALLS, capture.compare(function(wrap)
      local weight = lk.nn.Parameter(lk.ones({}, { device = "cuda" }))
      local optimizer = Counting({ weight })
      local step = wrap(function()
        optimizer:zero_grad();
        (weight * 2):backward()
        optimizer:step()
      end)
      for _ = 1, CALLS do step() end
      return optimizer:state_dict()
    end))
  end)

  on_cuda("trains a module that counts its calls, and warns once of each counter", function()
    local result = job.on_ranks(2, function(_, _, device)
      local Net = lk.nn.Module:extend("Net")
      function Net:init() self.layers, self.calls = capture.model(device), 0 end

      function Net:forward(x)
        self.calls = self.calls + 1
        return self.layers(x)
      end

      local net, steps
      assert.equal(2, capture.compare(function(wrap)
        net, steps = Net(), 0
        local ddp, losses = lk.nn.DDP(net), {}
        local optimizer = lk.optim.SGD(ddp:parameters(), { lr = 0.1 })
        local step = wrap(function(x, y)
          steps = steps + 1
          ddp:zero_grad()
          local loss = lk.nn.functional.cross_entropy(ddp(x), y)
          loss:backward()
          optimizer:step()
          return loss
        end)
        for i = 1, 40 do losses[i] = step(capture.batch(i, device)) end
        return losses
      end))
      assert.same({ 2, 2 }, { net.calls, steps })
    end)
    expect.contains(result.stderr, "capture: the function assigns to steps, which its replays will not do",
      "calls, which its replays will not do")
    assert.is_nil(result.stderr:find("could be replayed"))
  end)

  on_cuda("shows a prompt the numbers", function()
    local folder <close> = process.folder()
    local path = folder.write("script.lua", [[
      local lk = require "lockstep"
      local w, calls, stats = lk.zeros({}, { device = "cuda" }), 10, { calls = 20 }
      lk.capture(function()
        calls = calls + 1
        stats.calls = stats.calls + 1
        lk.breakpoint()
        w:add_(1)
      end)()
    ]])
    local command = { process.lockstep, "shell", "-n", "1", "--device", "cuda", path }
    local result = process.run(command, { input = "calls * 1000 + stats.calls\n:continue\n", timeout = 120 })
    assert.equal(0, result.status, result.output)
    expect.contains(result.output, "11021")
  end)

  on_cuda("finds a counter while the script is interrupted", function()
    job.on_ranks(1, function(_, _, device)
      local one = lk.ones({}, { device = device })
      -- This is the signal with which the shell and the watchdog reach a script.
      os.execute("(while kill -URG $PPID; do :; done) >/dev/null 2>&1 &")
      for _ = 1, 30 do
        local calls, stats = 0, { calls = 0 }
        local step = lk.capture(function()
          calls = calls + 1
          stats.calls = stats.calls + 1
          return one * 2
        end)
        for _ = 1, 4 do expect.equal(2, step()) end
        assert.same({ 2, 2 }, { calls, stats.calls })
      end
    end)
  end)
end)
