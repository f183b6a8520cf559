local expect = require("support.expect")
local job = require("support.job")
local lk = require("lockstep")
local dist = lk.dist

describe("dist.all_gather_into_tensor #device", function()
  it("fills an output that is joined, stacked, flat or strided, as all_gather does", function()
    job.on_ranks(3, function(rank, world, device)
      local on = { dtype = "int64", device = device }
      local input = (lk.arange(0, 8, on):reshape({ 4, 2 }) + 10 * rank):t()
      local joined = dist.all_gather(input)
      for _, async in ipairs({ false, true }) do
        for _, output in ipairs({
          lk.zeros({ 2 * world, 4 }, on),
          lk.zeros({ world, 2, 4 }, on),
          lk.zeros({ 8 * world }, on),
          lk.zeros({ 4, 2 * world }, on):t(),
        }) do
          local result = dist.all_gather_into_tensor(output, input, { async = async })
          assert.is_true(rawequal(output, async and result:wait() or result))
          expect.equal(joined, output:reshape({ 2 * world, 4 }))
        end
      end
      assert.same({ 0, 1, 2 }, dist.all_gather_into_tensor(lk.zeros({ 3 }, on), lk.full({}, rank, on)):tolist())
      assert.same({}, dist.all_gather_into_tensor(lk.zeros({ 0 }, on), lk.zeros({ 0 }, on)):tolist())
    end, { timeout = 60 })
  end)

  it("takes any part of the output as its input", function()
    job.on_ranks(2, function(rank, _, device)
      local rows = 300000
      for _, part in ipairs({ rank, 1 - rank }) do
        local output = lk.zeros({ 2 * rows }, { device = device })
        local own = output:narrow(1, part * rows + 1, rows):fill_(rank + 1)
        dist.all_gather_into_tensor(output, own, { async = true }):wait()
        assert.same({ rows, 2 * rows }, output:reshape({ 2, rows }):sum(2):tolist())
      end
    end, { timeout = 60 })
  end)

  it("returns from an async call before the other ranks have made theirs", function()
    job.on_ranks(2, function(rank, _, device)
      local group, output = dist.new_group({ 0, 1 }), lk.zeros({ 2 }, { device = device })
      local function start(value)
        local input = lk.full({ 1 }, value + 0.0, { device = device })
        return dist.all_gather_into_tensor(output, input, { group = group, async = true })
      end
      start(0):wait():tolist()
      local work = rank == 0 and start(5)
      dist.barrier()
      assert.same({ 5, 6 }, (work or start(6)):wait():tolist())
    end, { timeout = 60 })
  end)

  it("names ranks whose rows differ, or that call all_gather", function()
    for _, other in ipairs({ "all_gather_into_tensor(float32 [3]", "all_gather(float32 [3]" }) do
      job.on_ranks(2, function(rank, _, device)
        local input = lk.ones({ 2 + rank }, { device = device })
        expect.raises(function()
          if rank == 1 and not other:find("into") then
            dist.all_gather(input):tolist()
          else
            dist.all_gather_into_tensor(lk.zeros({ 2 * #input }, { device = device }), input):tolist()
          end
        end, "collective mismatch", "rank 0: all_gather_into_tensor(float32 [2]", "rank 1: " .. other)
      end, { timeout = 60 })
    end
  end)

  it("refuses a wrong output, and the use of either tensor before the wait", function()
    job.on_ranks(2, function(_, _, device)
      local input, output = lk.ones({ 2, 3 }, { device = device }), lk.zeros({ 4, 3 }, { device = device })
      local function refuses(first, second, ...)
        expect.raises(function() dist.all_gather_into_tensor(first, second) end, "all_gather_into_tensor", ...)
      end
      refuses(input, output, "comes first", "[2, 3]")
      refuses(output:reshape({ 2, 6 }), input, "[2, 6]", "2 inputs of shape [2, 3]")
      refuses(output:double(), input, "float64", "float32")
      refuses({ output }, input, "output")
      refuses(output, nil, "input")
      local work = dist.all_gather_into_tensor(output, input, { async = true })
      expect.raises(function() return output + 1 end, "all_gather_into_tensor")
      expect.raises(function() input:zero_() end, "all_gather_into_tensor")
      expect.equal(6, input:sum())
      expect.equal(12, work:wait():sum())
    end, { timeout = 60 })
  end)

  it("gathers a loss for reading, but drops no gradient in silence", function()
    job.on_ranks(2, function(rank, _, device)
      local x, losses = lk.ones({}, { device = device, requires_grad = true }), lk.zeros({ 2 }, { device = device })
      for step = 1, 2 do
        local loss = x * x * (rank + step)
        assert.same({ step, step + 1 }, dist.all_gather_into_tensor(losses, loss):tolist())
        loss:backward()
        expect.raises(function() (losses:sum() + x):backward() end, "all_gather_into_tensor")
      end
      local saved = lk.ones({ 2 }, { device = device })
      local product = (saved * x):sum()
      dist.all_gather_into_tensor(saved, x:detach())
      expect.raises(function() product:backward() end, "modified in place")
    end, { timeout = 60 })
  end)

  it("is recomputed by a checkpoint without communicating, and replayed by a capture", function()
    job.on_ranks(2, function(rank, _, device)
      local w = lk.ones({}, { device = device, requires_grad = true })
      local function weighted(x)
        return (dist.all_gather_into_tensor(lk.zeros({ 2 }, { device = device }), x) * w):sum()
      end
      local loss = lk.autograd.checkpoint(weighted, lk.full({}, rank + 1.0, { device = device }))
      local calls = dist.stats().collectives
      loss:backward()
      assert.same({ 3, calls }, { w.grad:item(), dist.stats().collectives })
      local captured = lk.capture(weighted)
      for step = 1, 5 do
        expect.equal(2 * step + 1, captured(lk.full({}, rank + step + 0.0, { device = device })))
      end
    end, { timeout = 60 })
  end)
end)
