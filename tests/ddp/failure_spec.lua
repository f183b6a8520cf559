local expect = require("support.expect")
local job = require("support.job")
local models = require("support.models")
local lk = require("lockstep")
local nn, optim, dist = lk.nn, lk.optim, lk.dist

--- The identity, whose backward raises if `fails`. It lets buckets start before it.
local function trap(x, fails)
  return lk.autograd.Function({
    communicates = false,
    forward = function(_, value) return value end,
    backward = function(_, grad) return assert(not fails, "the trap was sprung") and grad end,
  })(x)
end

describe("a backward that fails on one rank #device", function()
  it("fails on all, causes no rebuild, and leaves the next step working (F3)", function()
    job.on_ranks(2, function(rank, _, device)
      local model = models.scalars({ "a", "b" }, function(self, x, fails)
        local hidden = self.a * x
        hidden:register_hook(function() assert(not fails, "the hook gave up") end)
        return self.b * hidden
      end, device)
      local ddp = nn.DDP(model, { bucket_cap_mb = 0 })
      for _, culprits in ipairs({ { true, true }, { false, true } }) do
        expect.raises(function() ddp(1, culprits[rank + 1]):backward() end,
          culprits[rank + 1] and "the hook gave up" or "on rank 1 this backward failed")
        assert.same({ {}, 0 }, { models.grads(model), ddp:stats().rebuilds })
      end
      ddp(1 + 2 * rank):backward()
      assert.same({ { a = 2, b = 2 }, 1 }, { models.grads(model), ddp:stats().rebuilds })
    end)
  end)

  it("fails both of two wrappers, even after all of their gradients are ready", function()
    job.on_ranks(2, function(rank, _, device)
      local first, second = nn.DDP(models.scale(device)), nn.DDP(models.scale(device))
      for _, fails in ipairs({ true, false, true, false }) do
        local x = lk.tensor(1 + 2 * rank, { device = device, requires_grad = true })
        local succeeded = pcall(function()
          second(first(trap(x, fails and rank == 0))):backward()
          lk.synchronize()
        end)
        local expected = { w = not fails and 2 or nil }
        assert.same({ not fails, expected, expected }, { succeeded, models.grads(first), models.grads(second) })
      end
    end)
  end)

  it("fails a wrapper of all ranks when the cause is in one of a subgroup", function()
    job.on_ranks(4, function(rank, _, device)
      local halves = { dist.new_group({ 0, 1 }), dist.new_group({ 2, 3 }) }
      local shared = nn.DDP(models.scale(device))
      local own = nn.DDP(models.linear({ "a", "b" }, device), { process_group = halves[rank // 2 + 1] })
      local learns_why = rank < 2 or device == "cpu" -- a GPU's error flags name only one wrapper's parameters
      expect.raises(function() own({ a = shared(1), b = rank ~= 1 and 1 or nil }):backward() end, "on rank 1",
        learns_why and "to b" or "failed")
      assert.same({}, models.grads(shared))
      own({ a = shared(rank), b = 1 }):backward()
      assert.same({ w = 1.5 }, models.grads(shared))
    end)
  end)

  it("is not applied by a peer that steps before it next waits", function()
    job.on_ranks(2, function(rank, _, device)
      local model = models.scalars({ "w" }, function(self, fails) return trap(self.w * 1, fails) end, device)
      local ddp, opt = nn.DDP(model), optim.AdamW(model:parameters(), { lr = 0.5, weight_decay = 0 })
      local function step(fails)
        opt:zero_grad()
        ddp(fails):backward()
        opt:step()
        lk.synchronize()
      end
      step(false)
      expect.raises(function() step(rank == 1) end, rank == 1 and "the trap was sprung" or "on rank 1")
      expect.close(0.5, model.w)
    end)
  end)

  it("is not applied after a bad index on another rank", function()
    job.on_ranks(2, function(rank, _, device)
      local model = nn.Linear(1, 2, { device = device })
      local ddp, opt = nn.DDP(model), optim.SGD(model:parameters(), { lr = 1 })
      local function step(label)
        local target = lk.tensor({ label }, { dtype = "int64", device = device })
        nn.functional.cross_entropy(ddp(lk.ones({ 1, 1 }, { device = device })), target):backward()
        opt:step()
        lk.synchronize()
      end
      step(0)
      local before = model.bias:tolist()
      if rank == 1 or device ~= "cpu" then -- on the CPU it raises in forward, and there is no backward
        expect.raises(function() step(7 * rank) end, rank == 1 and "7" or "on rank 1")
      end
      expect.equal(before, model.bias)
    end)
  end)

  it("ends the job with that rank's error as the cause", function()
    local result = job.attempt(3, function(rank, _, device)
      local ddp = nn.DDP(models.scalars({ "w" }, function(self) return trap(self.w * 1, rank == 2) end, device))
      ddp():backward()
    end)
    assert.equal(1, result.status)
    local last_block = result.stderr:match(".*lockstep: (.*)")
    assert.truthy(last_block:find("^rank 2 failed: [^\n]*the trap was sprung"), result.stderr)
  end)

  it("includes a saved tensor that only one rank has changed", function()
    job.on_ranks(2, function(rank, _, device)
      local ddp, x = nn.DDP(models.scale(device)), lk.ones({}, { device = device })
      local y = ddp(x)
      if rank == 0 then
        x:add_(1)
      end
      expect.raises(function() y:backward() end, rank == 0 and "modified in place" or "on rank 0")
    end)
  end)
end)

describe("a backward that fails before a gather in it", function()
  it("leaves the ranks in step", function()
    job.on_ranks(2, function(rank)
      local ddp = nn.DDP(models.scalars({ "a", "b" }, function(self, x) return self.a * self.b * x end),
        { bucket_cap_mb = 0 })
      local function step(fails) trap(dist.all_gather(ddp(lk.tensor({ 1 + 2 * rank }))), fails):sum():backward() end
      expect.raises(function() step(rank == 1) end, rank == 1 and "the trap was sprung" or "collective mismatch")
      step(false)
      assert.same({ a = 4, b = 4 }, models.grads(ddp))
    end)
  end)
end)

describe("check_finite #device", function()
  it("names the rank and the parameter, and every rank skips the step (D6)", function()
    job.on_ranks(2, function(rank, _, device)
      local model = models.linear({ "v", "w" }, device)
      local ddp, opt = nn.DDP(model, { check_finite = true }), optim.SGD(model:parameters(), { lr = 0.5 })
      for _, bad in ipairs({ 0 / 0, -math.huge }) do
        expect.raises(function() ddp({ v = 3e38, w = rank == 1 and bad or 1 }):backward() lk.synchronize() end,
          "on rank 1", "NaN or an infinity in the gradient of w,")
        opt:step()
        expect.equal(1, model.w)
      end
      ddp({ v = 1, w = 1 + 2 * rank }):backward()
      opt:step()
      expect.equal(0, model.w)
    end)
  end)
end)

describe("a mismatched collective #device", function()
  it("updates no weight", function()
    job.on_ranks(2, function(rank, _, device)
      local model = models.scale(device)
      local opt = optim.SGD(model:parameters(), { lr = 1 })
      model(1):backward()
      dist.all_reduce(lk.ones({ 1 }, { device = device }))
      lk.synchronize()
      local before = model.w:detach()
      lk.sleep(0.1 * rank) -- so that rank 0 launches, and queues its step behind that
      expect.raises(function()
        dist.all_reduce(model.w.grad, { op = rank == 0 and "sum" or "max" })
        opt:step()
        lk.synchronize()
      end, "collective mismatch")
      local readable, value = pcall(before.item, before)
      assert.is_true(value == 1 or not readable and device ~= "cpu")
    end)
  end)
end)

describe("--check-replicas #device", function()
  it("names the first parameter that drifts, and the rank that it drifts on", function()
    local function train(rank, _, device)
      local model = models.linear({ "a", "b", "c" }, device)
      local ddp, opt = nn.DDP(model), optim.SGD(model:parameters())
      for step = 1, 8 do
        ddp({ a = rank, b = 1, c = step }):backward()
        opt:step()
        opt:zero_grad()
        if step == 3 and rank == 0 then
          model.b:detach():add_(1e-6)
          model.c:detach():add_(1)
        end
      end
    end
    local result = job.attempt(3, train, { flags = { "--check-replicas", "2" } })
    assert.equal(1, result.status)
    expect.contains(result.stderr, "after 4 steps", "parameter b on rank 0 differs from that on rank 1")
  end)
end)
