local expect = require("support.expect")
local job = require("support.job")
local models = require("support.models")
local device = require("support.target").type
local lk = require("lockstep")
local nn, F, dist, checkpoint = lk.nn, lk.nn.functional, lk.dist, lk.autograd.checkpoint

local function call(fn, ...) return fn(...) end

local function leaf(values) return lk.tensor(values, { device = device, requires_grad = true }) end

--- The scenario returns the same with and without checkpoints.
local function expect_unchanged(scenario)
  lk.manual_seed(1)
  local expected = scenario(call)
  lk.manual_seed(1)
  assert.same(expected, scenario(checkpoint))
end

describe("checkpoint #device", function()
  it("gives the plain gradients for nested calls, several outputs, and values that are no tensors", function()
    expect_unchanged(function(run)
      local x, w, leaked = leaf({ 0.5, -1 }), leaf({ 2, 3 }), nil
      local a, text, b = run(function(input, gap, k)
        assert.is_nil(gap)
        leaked = (input * w):sin():exp()
        local inner = run(function(v) return (v * w):tanh() end, input:exp())
        return inner * inner, "text", { (inner * k):sigmoid() }
      end, x, nil, 3)
      local loss = (a + b[1] + leaked):sum()
      loss:backward({ retain_graph = true })
      loss:backward()
      expect.raises(function() loss:backward() end, "already freed")
      return { text, x.grad:tolist(), w.grad:tolist() }
    end)
  end)

  it("sees the tensors that it captured, though its result replaces them", function()
    expect_unchanged(function(run)
      local w = leaf({ 2, -1 })
      local h = w:exp()
      for _ = 1, 3 do
        h = run(function() return (h * w):tanh() end)
      end
      h:sum():backward()
      return w.grad:tolist()
    end)
  end)

  it("repeats both generators' numbers, and leaves them where they were", function()
    expect_unchanged(function(run)
      local x = leaf({ 1, 2, 3, 4, 5, 6, 7, 8 })
      local y = run(function(v) return (F.dropout(v, 0.5) * math.random()):tanh() end, x)
      local between = { lk.rand({}):item(), math.random() }
      y:sum():backward()
      return { x.grad:tolist(), between, lk.rand({}):item(), math.random() }
    end)
  end)

  it("sees the modes and buffers of forward, and writes no buffer again", function()
    expect_unchanged(function(run)
      local model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout(0.3), nn.Tanh())
      local counter = models.scalars({ "w" }, function(self, x)
        self.written:add_(1)
        self.replaced = self.replaced * 2
        return (x * self.w * self.written:clone() * self.replaced):sin()
      end, "cpu")
      counter:register_buffer("written", lk.zeros({}))
      counter:register_buffer("replaced", lk.ones({}))
      model:append(counter):to(device)
      local x = lk.randn({ 2, 4, 2 }, { device = device })
      local y = run(model, x[1]) + run(model, x[2])
      model:eval()
      y:sum():backward()
      local state = { model[1].weight.grad:tolist(), counter.w.grad:item(), model[3].training }
      for name, tensor in pairs(model:state_dict()) do
        state[name] = tensor:tolist()
      end
      return state
    end)
  end)

  it("keeps each parameter in the one graph, so that it is reduced once (R4)", function()
    job.on_ranks(2, function(rank, _, own_device)
      local ddp = nn.DDP(models.scalars({ "w" }, function(self, x)
        local function f(v) return self.w * v end
        return lk.autograd.checkpoint(f, lk.autograd.checkpoint(f, x))
      end, own_device))
      ddp.module.w:detach():fill_(3)
      ddp(lk.tensor(1 + 2 * rank, { device = own_device })):backward()
      assert.same({ 12, 1 }, { ddp.module.w.grad:item(), ddp:stats().reductions })
    end)
  end)

  it("replays collectives rather than repeat them", function()
    job.on_ranks(2, function(rank, _, own_device)
      local results = {}
      for i, run in ipairs({ call, lk.autograd.checkpoint }) do
        local x = lk.tensor({ 1, 2 + rank }, { device = own_device, requires_grad = true })
        local before = dist.stats().collectives
        run(function(v)
          local scale = dist.all_reduce(v:detach():sum(), { async = true }):wait()
          local shift = dist.broadcast(v:detach() * 2) * dist.all_gather_object(rank)[2]
          return (dist.all_gather(v:sin() + shift) / scale):exp() * dist.global_mean(v:sum(), 2)
        end, x):sum():backward()
        results[i] = { x.grad:tolist(), dist.stats().collectives - before }
      end
      assert.same(results[1], results[2])
    end)
  end)

  it("updates SyncBatchNorm's statistics once (R17)", function()
    job.on_ranks(2, function(rank, _, own_device)
      for _, case in ipairs({
        { rows = { { 1 }, { 2, 3, 6 } }, running = { 0.3, 1.366667 } },
        { rows = { { 1, 3 }, {} }, running = { 0.2, 1.1 }, outputs = { { -0.999995 }, { 0.999995 } } },
      }) do
        local norm = nn.SyncBatchNorm(1):to(own_device)
        local x = lk.tensor(case.rows[rank + 1], { device = own_device, requires_grad = true })
        local y = lk.autograd.checkpoint(nn.DDP(norm), x:reshape({ #x, 1 }));
        (y ^ 3):sum():backward()
        expect.close(case.running, { norm.running_mean:item(), norm.running_var:item() })
        expect.equal(1, norm.num_batches_tracked)
        if case.outputs then
          expect.close(rank == 0 and case.outputs or {}, y)
        end
      end
    end)
  end)
end)

describe("checkpoint", function()
  it("holds only its inputs between forward and backward, and nothing afterwards", function()
    local function live()
      collectgarbage()
      collectgarbage()
      return lk.memory_stats("cpu").live // 400000
    end
    local x = lk.ones({ 100000 }, { requires_grad = true })
    local before, runs = live(), 0
    local loss = checkpoint(function(v)
      runs = runs + 1
      for _ = 1, 10 do
        v = v:tanh()
      end
      return v:sum()
    end, x * 2)
    assert.equal(before + 1, live())
    loss:backward()
    x.grad = nil
    assert.same({ before, 2 }, { live(), runs })
  end)

  it("is an error, never a wrong gradient, if what the function used has changed", function()
    local w, held, skips = lk.ones({ 2 }, { requires_grad = true }), { shift = lk.ones({ 2 }) }, false
    local function forward()
      return checkpoint(function() return (skips and w or w:sin() + held.shift * 2):tanh():sum() end)
    end
    for message, change in pairs({
      ["modified in place"] = function() held.shift:add_(1) end,
      ["did not use in forward"] = function() held.shift = held.shift + 1 end,
      ["that it did not use"] = function(y) held.shift = y end,
      ["did not repeat its forward"] = function() skips = true end,
    }) do
      local y = forward()
      change(y)
      expect.raises(function() y:backward() end, "checkpointed function", message)
      held.shift, skips = lk.ones({ 2 }), false
    end
    assert.is_nil(w.grad)
  end)

  it("refuses to rewrite an input's history, and passes errors on", function()
    local x = lk.ones({ 2 }, { requires_grad = true })
    expect.raises(function() checkpoint(function(v) return v:mul_(2) end, x * 1) end, "change a clone")
    expect.raises(function() checkpoint(error, "mine") end, "mine")
    expect.raises(function() checkpoint(3) end, "must be a function")
    expect.raises(coroutine.wrap(function() checkpoint(coroutine.yield) end), "yield")
    expect.equal({ 2, 2 }, lk.autograd.grad(checkpoint(function(v) return (v * 1) ^ 2 end, x):sum(), { x })[1])
  end)
end)
