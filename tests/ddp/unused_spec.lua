local expect = require("support.expect")
local job = require("support.job")
local models = require("support.models")
local lk = require("lockstep")
local nn, optim, dist = lk.nn, lk.optim, lk.dist

local FIND = { find_unused_parameters = true }

describe("DDP with find_unused_parameters #device", function()
  it("averages what some rank used, and leaves the rest alone (R1)", function()
    job.on_ranks(2, function(rank, _, device)
      local model = models.linear({ "a", "b", "c" }, device)
      local ddp, opt = nn.DDP(model, FIND), optim.SGD(model:parameters(), { lr = 0.1, weight_decay = 0.1 })
      ddp({ a = 1 + 2 * rank, b = rank == 0 and 4 or nil }):backward()
      assert.same({ a = 2, b = 2 }, models.grads(model))
      opt:step()
      expect.close({ 0.79, 0.79, 1 }, { model.a:item(), model.b:item(), model.c:item() })
    end)
  end)

  it("keeps the marks of a no_sync window, until zero_grad (R2)", function()
    job.on_ranks(2, function(rank, _, device)
      local ddp = nn.DDP(models.linear({ "a", "b" }, device), FIND)
      for _, zeroes in ipairs({ false, true }) do
        ddp:zero_grad()
        ddp:no_sync(function() ddp({ a = 1 + 2 * rank }):backward() end)
        if zeroes then
          ddp:zero_grad()
        end
        ddp({ b = 5 + 2 * rank }):backward()
        assert.same({ a = not zeroes and 2 or nil, b = 6 }, models.grads(ddp))
        assert.same({ a = zeroes and 0 or 2, b = 2 }, ddp:used_map())
      end
    end)
  end)

  it("sums one map in each backward, and clears it (F2)", function()
    job.on_ranks(2, function(rank, _, device)
      local ddp = nn.DDP(models.linear({ "a", "b" }, device), FIND)
      assert.same({ a = 0, b = 0 }, ddp:used_map())
      for step = 0, 5 do
        local before = dist.stats().collectives
        ddp({ a = 1, b = rank == 1 and step % 2 == 1 and 2 or nil }):backward()
        assert.same({ a = 2, b = step % 2 }, ddp:used_map())
        assert.equal(step == 0 and 3 or 2, dist.stats().collectives - before) -- the map, the bucket, one rebuild
      end
      assert.same({ a = 6, b = 3 }, models.grads(ddp))
    end)
  end)

  it("leaves nil a gradient that a custom function withholds on every rank", function()
    job.on_ranks(2, function(_, _, device)
      local Gate = lk.autograd.Function({ forward = function(_, x) return x end, backward = function() return nil end })
      local ddp = nn.DDP(models.scalars({ "a", "b" }, function(self) return self.a * Gate(self.b) end, device), FIND)
      ddp():backward()
      assert.same({ { a = 1 }, { a = 2, b = 0 } }, { models.grads(ddp), ddp:used_map() })
    end)
  end)

  it("sends nothing stale (R11)", function()
    job.on_ranks(2, function(rank, _, device)
      local ddp = nn.DDP(models.linear({ "w", "other" }, device), FIND)
      for step, inputs in ipairs({ { 1, 3 }, { 5, 7 }, { 4 } }) do
        ddp:zero_grad()
        ddp({ w = inputs[rank + 1], other = 1 }):backward()
        expect.equal(({ 2, 6, 2 })[step], ddp.module.w.grad)
      end
    end)
  end)

  it("keeps every bit of a gradient that no rank added to", function()
    job.on_ranks(3, function(rank, _, device)
      local ddp = nn.DDP(models.linear({ "a", "b", "c" }, device), FIND)
      ddp({ a = 1, b = 0.7 * rank + 0.01 }):backward()
      local kept, value = ddp.module.b.grad, ddp.module.b.grad:item()
      ddp.module.c.grad = lk.tensor(rank, { device = device })
      ddp({ a = 1 }):backward()
      assert.same({ a = 2, b = value, c = rank }, models.grads(ddp))
      ddp({ a = 1, b = rank == 2 and 3 or nil }):backward()
      expect.close({ value + 1, value + 1 }, { kept:item(), ddp.module.b.grad:item() })
    end)
  end)
end)

describe("DDP without it #device", function()
  it("fails the same backward on every rank, and moves no weight (R3)", function()
    job.on_ranks(2, function(rank, _, device)
      local model = models.linear({ "a", "b" }, device)
      local ddp, opt = nn.DDP(model), optim.SGD(model:parameters(), { lr = 1 })
      for step = 1, 2 do -- before the rebuild, and after it
        expect.raises(function()
          ddp({ a = 1, b = rank == 0 and 1 or nil }):backward()
          lk.synchronize()
        end, "on rank 1", "no gradient to b,", "find_unused_parameters = true")
        assert.same({}, models.grads(model))
        opt:step()
        expect.equal(3 - 2 * step, model.b)
        ddp({ a = 1, b = 1 + 2 * rank }):backward()
        opt:step()
        opt:zero_grad()
      end
      assert.same({ a = 2, b = 2 }, ddp:used_map())
    end)
  end)

  it("names the ranks and parameters once when the job ends of it", function()
    local result = job.attempt(3, function(rank, _, device)
      local ddp = nn.DDP(models.linear({ "a", "b", "c" }, device))
      ddp({ a = 1, b = rank ~= 1 and 1 or nil, c = rank ~= 2 and 1 or nil }):backward()
    end)
    assert.equal(1, result.status)
    expect.contains(result.stderr, "on ranks 1-2 this backward gave no gradient to one or more of b, c")
    assert.equal(1, select(2, result.stderr:gsub("find_unused_parameters", "")))
  end)

  it("gives the same error however often it is caught, and never rebuilds (F3)", function()
    job.on_ranks(2, function(rank, _, device)
      local model = nn.Module()
      model.net1, model.net2 = nn.Linear(2, 2, { bias = false }), nn.Linear(2, 2, { bias = false })
      function model:forward(x, both) return both and self.net2(self.net1(x)) or self.net1(x) end
      local ddp, x = nn.DDP(model:to(device), { bucket_cap_mb = 0 }), lk.full({ 1, 2 }, rank, { device = device })
      for _ = 1, 4 do
        expect.raises(function() ddp(x):sum():backward() end,
          "on ranks 0-1 this backward gave no gradient to net2.weight", "find_unused_parameters")
      end
      assert.equal(0, ddp:stats().rebuilds)
      ddp(x, true):sum():backward()
      assert.equal(1, ddp:stats().rebuilds)
    end)
  end)
end)

describe("DDP with static_graph #device", function()
  it("allows a first step in no_sync and unused parameters, but no change (R16)", function()
    job.on_ranks(2, function(rank, _, device)
      local ddp = nn.DDP(models.linear({ "a", "b", "c" }, device), { static_graph = true })
      local usual = { a = 1 + 2 * rank, b = rank == 0 and 4 or nil }
      ddp:no_sync(function() ddp(usual):backward() end)
      ddp(usual):backward()
      assert.same({ a = 4, b = 4 }, models.grads(ddp))
      for name, inputs in pairs({ c = { a = 1, b = 1, c = 1 }, b = { a = 1 } }) do
        expect.raises(function() ddp(rank == 0 and inputs or usual):backward() end, "on rank 0", "used " .. name .. ",",
          "static_graph")
      end
      ddp(usual):backward()
      assert.same({ a = 2, b = 2 }, models.grads(ddp))
    end)
  end)
end)

describe("ddp:sync #device", function()
  it("reduces whatever each rank has accumulated or assigned", function()
    job.on_ranks(3, function(rank, _, device)
      local ddp = nn.DDP(models.linear({ "a", "b", "c", "d" }, device))
      for _ = 1, rank do
        ddp:no_sync(function() ddp({ a = 3, b = rank == 1 and 6 or nil }):backward() end)
      end
      ddp.module.d.grad = lk.tensor(rank, { device = device })
      ddp:sync()
      assert.same({ a = 3, b = 2, d = 1 }, models.grads(ddp))
      assert.same({ a = 2, b = 1, c = 0, d = 3 }, ddp:used_map())
      optim.SGD(ddp:parameters()):step()
      ddp:zero_grad()
      ddp:sync()
      assert.same({}, models.grads(ddp))
    end)
  end)
end)
