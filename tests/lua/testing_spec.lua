-- schedule: timed
local expect = require("support.expect")
local lk = require("lockstep")
local process = require("support.process")
local testing = require("lockstep.testing")
local nn, dist = lk.nn, lk.dist

local function line_below(distance)
  return ("testing_spec.lua:%d"):format(debug.getinfo(2, "l").currentline + distance)
end

describe("lockstep.testing", function()
  it("returns each rank's result, with its tensors", function()
    local results = testing.run(3, function(rank, world_size, device, step, word)
      local sum = dist.all_reduce(lk.tensor({ rank * step }))
      return rank ~= 1 and { sum = sum, world_size, device, word } or nil
    end, { args = { 10, "word" } })
    assert.is_nil(results[2])
    for _, result in ipairs({ results[1], results[3] }) do
      expect.equal({ 30 }, result.sum)
      assert.same({ 3, "cpu", "word" }, { table.unpack(result) })
    end
  end)

  it("runs a script with its arguments and the modules beside it", function()
    local folder <close> = process.folder()
    folder.write("beside.lua", "return 100")
    local script = folder.write("s.lua", 'return require("beside") + require("lockstep").dist.rank() .. arg[1] .. ...')
    assert.same({ "10077", "10177" }, testing.run(2, script, { args = { 7 } }))
  end)

  it("copies the locals that a function uses, keeping their cycles, sharing and metatables", function()
    local count, ring, sqrt, relu = 0, {}, math.sqrt, nn.functional.relu
    local x = lk.tensor({ -1, 2 }, { requires_grad = true })
    local defaults = setmetatable({}, { __index = { colour = "red" } })
    ring.next = ring
    local function tally(times)
      count = count + 1
      return times > 1 and tally(times - 1)
    end
    local results = testing.run(1, function()
      tally(4)
      relu(x):sum():backward()
      return { sqrt(count), ring.next == ring, defaults.colour, x.grad:tolist() }
    end)
    assert.same({ { 2, true, "red", { 0, 1 } } }, results)
    assert.equal(0, count)
  end)

  it("copies a spec's own classes and custom functions", function()
    local Triple = lk.autograd.Function({
      forward = function(_, x) return x * 3 end,
      backward = function(_, grad) return grad * 3 end,
    })
    local Base = nn.Module:extend("Base")
    function Base:init()
      self.w = nn.Parameter(lk.ones({ 1 }))
    end

    local Net = Base:extend("Net")
    function Net:forward(x)
      return Triple(self.w * x)
    end

    assert.same({ 6, 6 }, testing.run(2, function(rank)
      local ddp = nn.DDP(Net())
      ddp(lk.tensor({ 1 + 2 * rank })):sum():backward()
      return ddp.module.w.grad:item()
    end))
  end)

  it("names the rank, the line and the cause of a failed assertion, and shows what was printed", function()
    local line = line_below(3)
    local function body(rank)
      print("hello from " .. rank)
      assert.equal(0, rank)
      dist.barrier()
    end
    expect.raises(function() testing.run(2, body) end,
      "testing.run: ", "rank 1 failed", line, "Expected objects to be equal", "[1] hello from 1")
  end)

  it("tells how a job ended, for tests of failure", function()
    local outcome = testing.attempt(2, function(rank)
      io.stderr:write("a warning\n")
      dist.all_reduce(lk.ones({ 2 + rank }))
    end)
    assert.is_false(outcome.ok)
    expect.contains(outcome.failure, "collective mismatch", "rank 1: all_reduce(float32 [3]")
    expect.contains(outcome.output, "[0] a warning")
    assert.no.matches("a warning", outcome.failure)
    expect.contains(testing.attempt(1, function() os.exit(3) end).failure, "rank 0 exited with status 3")
  end)

  it("stops a job at its time limit, says where each rank was, and leaves no process", function()
    local line = line_below(1)
    local function sleep() lk.sleep(600) end
    local outcome = testing.attempt(2, function(rank)
      print("process " .. process.ids())
      return rank == 0 and dist.barrier() or sleep()
    end, { timeout = tonumber(os.getenv("LOCKSTEP_TEST_SLACK")) or 3 })
    expect.contains(outcome.failure, "time limit", "rank 0: waiting for rank 1 in barrier()", line)
    local ranks = { outcome.output:match("process (%d+).*process (%d+)") }
    assert.same({ 2, {} }, { #ranks, process.survivors(ranks, 5) })
  end)

  it("names what it cannot copy, in either direction", function()
    local model, settings = nn.Linear(1, 1), { files = { io.tmpfile() } }
    local loader = lk.data.Loader({ lk.ones({ 2 }) }, { batch_size = 1 })
    for message, body in pairs({
      ["'model' is a model, which cannot be copied"] = function() return model end,
      ["'settings.files[1]' is a userdata"] = function() return settings end,
      ["'loader' is a lockstep.Loader"] = function() return loader end,
      ["'result.thread' is a coroutine"] = function() return { thread = coroutine.create(print) } end,
    }) do
      expect.raises(function() testing.run(1, body) end, message)
    end
  end)

  for message, arguments in pairs({
    ["the number of ranks must be an integer from 1"] = { 0, print },
    ["the body must be a function or the path of a script"] = { 2, {} },
    ["cannot open the script absent.lua"] = { 2, "absent.lua" },
    ["args[1] must be a string or a number"] = { 2, "tests/run.lua", { args = { {} } } },
    ["did you mean 'timeout'"] = { 2, print, { time_out = 1 } },
  }) do
    it("refuses a call with: " .. message, function()
      expect.raises(function() testing.attempt(table.unpack(arguments)) end, "testing_spec.lua:", message)
    end)
  end
end)
