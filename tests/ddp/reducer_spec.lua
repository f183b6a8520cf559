local expect = require("support.expect")
local job = require("support.job")
local models = require("support.models")
local lk = require("lockstep")
local nn, optim, dist = lk.nn, lk.optim, lk.dist

describe("DDP #device", function()
  it("starts every rank from the first one's parameters and buffers", function()
    job.on_ranks(3, function(rank, _, device)
      local model = models.perceptron(rank, device)
      model:register_buffer("seen", lk.tensor({ rank + 5 }, { dtype = "int64", device = device }))
      model[1].bias.requires_grad = false
      local state = nn.DDP(model):state_dict()
      expect.equal({ 5 }, state.seen)
      for name, expected in pairs(models.perceptron(0, device):state_dict()) do
        expect.equal(expected, state[name])
      end
    end)
  end)

  it("reduces each of several backwards (R7)", function()
    job.on_ranks(2, function(rank, _, device)
      local ddp = nn.DDP(models.scale(device))
      local first, second = ddp(1 + 2 * rank), ddp(2 + 2 * rank)
      first:backward()
      expect.equal(2, ddp.module.w.grad)
      second:backward()
      expect.equal(5, ddp.module.w.grad)
    end)
  end)

  it("skips the reduction whether no_sync covers the forward, the backward or both (R9)", function()
    job.on_ranks(2, function(rank, _, device)
      for _, covered in ipairs({ "backward", "forward", "both" }) do
        local ddp = nn.DDP(models.scale(device))
        for i = 1, 3 do
          local x = i + 4 * rank
          if covered == "backward" then
            local y = ddp(x)
            ddp:no_sync(function() y:backward() end)
          elseif covered == "forward" then
            ddp:no_sync(function() return ddp(x) end):backward()
          else
            local _ <close> = ddp:no_sync()
            ddp(x):backward()
          end
        end
        expect.equal(6 + 12 * rank, ddp.module.w.grad)
        ddp(4 + 4 * rank):backward()
        expect.equal(18, ddp.module.w.grad)
        assert.equal(1, ddp:stats().reductions)
      end
    end)
  end)

  it("weighs uneven shares through global_mean (R10)", function()
    job.on_ranks(2, function(rank, _, device)
      for expected, shares in pairs({ [7] = { { 4 }, { 8, 8, 8 } }, [6] = { {}, { 4, 8 } } }) do
        local ddp, x = nn.DDP(models.scale(device)), lk.tensor(shares[rank + 1], { device = device })
        local mean = dist.global_mean(ddp(x):sum(), #x)
        mean:backward()
        expect.close(expected, mean)
        expect.close(expected, ddp.module.w.grad)
      end
      assert.equal(0.2, dist.global_mean(rank, 2 + rank))
    end)
  end)

  it("averages through a gather of its own output (C2)", function()
    job.on_ranks(2, function(rank, _, device)
      local ddp = nn.DDP(models.scale(device))
      local z = ddp(lk.tensor({ 1 + 2 * rank }, { device = device }));
      (z * dist.all_gather(z):sum()):sum():backward()
      expect.equal(16, ddp.module.w.grad)
    end)
  end)

  it("leaves a kept gradient, and views of it, their values (R20)", function()
    job.on_ranks(2, function(rank, _, device)
      local ddp = nn.DDP(nn.Linear(2, 1, { device = device }))
      ddp(lk.full({ 1, 2 }, 1 + 2 * rank, { device = device })):sum():backward()
      local kept, row = ddp.module.weight.grad, ddp.module.bias.grad[1]
      ddp:zero_grad();
      (ddp(lk.full({ 1, 2 }, 10, { device = device })) * 3):sum():backward()
      expect.equal({ { { 2, 2 } }, 1 }, { kept:tolist(), row:item() })
      expect.equal({ { 30, 30 } }, ddp.module.weight.grad)
    end)
  end)

  it("reduces an assigned gradient along with the new one", function()
    job.on_ranks(2, function(rank, _, device)
      local ddp, given = nn.DDP(models.scale(device)), lk.tensor(10 + 20 * rank, { device = device })
      ddp.module.w.grad = given
      ddp(1):backward()
      expect.equal({ 21, 10 + 20 * rank }, { ddp.module.w.grad:item(), given:item() })
    end)
  end)

  it("tags nested outputs, and reduces mixed dtypes and tied weights once", function()
    job.on_ranks(2, function(rank, _, device)
      local model = models.scalars({ "a", "b" }, function(self, x)
        return "text", { first = self.a * self.tied * x, rest = { self.b * x, self.half * x } }
      end, device)
      model.tied, model.half = model.a, nn.Parameter(lk.ones({}, { dtype = "bfloat16", device = device }))
      local ddp = nn.DDP(model)
      local text, out = ddp(1 + 2 * rank);
      (out.first + out.rest[1] + out.rest[2]):backward()
      assert.same({ "text", 4, 2, 2 }, { text, model.a.grad:item(), model.b.grad:item(), model.half.grad:item() })
      assert.same({ { names = { "half" }, bytes = 2 }, { names = { "b", "a" }, bytes = 8 } }, ddp:buckets())
    end)
  end)

  it("tags an output that is reached through a cycle, or at the end of a long chain", function()
    job.on_ranks(2, function(rank, _, device)
      local settings = {}
      settings.own = settings
      local model = models.scalars({ "w" }, function(self, x)
        local tree = { loss = self.w * x, settings = settings }
        tree.child = { parent = tree }
        local chain = tree
        for _ = 1, 100000 do
          chain = { rest = chain }
        end
        return chain
      end, device)
      local tree = nn.DDP(model)(1 + 2 * rank)
      while tree.rest do
        tree = tree.rest
      end
      tree.child.parent.loss:backward()
      assert.equal(2, model.w.grad:item())
      assert.is_true(tree.child.parent == tree and tree.settings == settings)
    end)
  end)

  it("starts a bucket while backward is still running", function()
    job.on_ranks(2, function(_, _, device)
      local ddp, launched
      local Probe = lk.autograd.Function({
        communicates = false,
        forward = function(_, x) return x end,
        backward = function(_, grad)
          launched = ddp:stats().reductions
          return grad
        end,
      })
      ddp = nn.DDP(models.scalars({ "a", "b" }, function(self, x)
        return self.b * Probe(self.a * x)
      end, device), { bucket_cap_mb = 0 })
      ddp(1):backward()
      assert.same({ 1, 2 }, { launched, ddp:stats().reductions })
    end)
  end)

  it("launches in one order when ranks finish their gradients in different ones (R12)", function()
    job.on_ranks(2, function(rank, _, device)
      local order = rank == 0 and { "a", "b", "c" } or { "c", "b", "a" }
      local model = models.scalars({ "a", "b", "c" }, function(self, x)
        local y = 0
        for _, name in ipairs(order) do
          y = y + self[name] * x * ({ a = 1, b = 10, c = 100 })[name]
        end
        return y
      end, device)
      local ddp = nn.DDP(model, { bucket_cap_mb = 0 })
      for _ = 1, 3 do
        ddp:zero_grad()
        ddp(1 + 2 * rank):backward()
        assert.same({ 2, 20, 200 }, { model.a.grad:item(), model.b.grad:item(), model.c.grad:item() })
      end
      local layouts = dist.all_gather_object(ddp:buckets())
      assert.same(layouts[1], layouts[2])
      assert.same({ { "c", "b", "a" }, 1 }, { ddp:layout(), ddp:stats().rebuilds })
    end)
  end)

  it("rebuilds its buckets once, in rank 0's order, and moves the gradients with them", function()
    job.on_ranks(2, function(rank, _, device)
      local order = rank == 0 and { "b", "c", "a" } or { "a", "b", "c" }
      local model = models.scalars({ "a", "b", "c" }, function(self, x)
        return self[order[1]] * (self[order[2]] * (self[order[3]] * x))
      end, device)
      local ddp = nn.DDP(model, { bucket_cap_mb = 8 / 2 ^ 20 })
      assert.same({ { names = { "c", "b" }, bytes = 8 }, { names = { "a" }, bytes = 4 } }, ddp:buckets())
      ddp(1 + 2 * rank):backward()
      local kept = model.c.grad
      order = { "a", "c", "b" }
      ddp(2 + 2 * rank):backward()
      assert.same({ { names = { "b", "c" }, bytes = 8 }, { names = { "a" }, bytes = 4 } }, ddp:buckets())
      assert.same({ { a = 5, b = 5, c = 5 }, 5, 1 }, { models.grads(model), kept:item(), ddp:stats().rebuilds })

      local resumed = nn.DDP(models.linear({ "a", "b", "c" }, device), { bucket_cap_mb = 8 / 2 ^ 20 })
      resumed:set_layout(ddp:layout())
      resumed({ a = 1, b = 1, c = 1 }):backward()
      assert.same(ddp:buckets(), resumed:buckets())
    end)
  end)

  it("trains two wrapped models, with one frozen for the other's step (R19)", function()
    job.on_ranks(2, function(rank, _, device)
      local generator, critic = nn.DDP(models.scale(device)), nn.DDP(models.scale(device))
      critic:requires_grad_(false)
      local fooled = critic(generator(1 + 2 * rank))
      critic:requires_grad_(true)
      fooled:backward()
      assert.same({ 2, 0 }, { generator.module.w.grad:item(), critic:stats().reductions })
      critic(generator(5 + 2 * rank)):backward()
      assert.same({ 8, 6 }, { generator.module.w.grad:item(), critic.module.w.grad:item() })
    end)
  end)

  it("gives the average to a rank whose own gradient is nil", function()
    job.on_ranks(2, function(rank, _, device)
      local Gate = lk.autograd.Function({
        forward = function(_, x) return x end,
        backward = function(_, grad) return rank == 1 and grad or nil end,
      })
      local ddp = nn.DDP(models.scalars({ "w" }, function(self) return Gate(self.w) * 3 end, device))
      ddp():backward()
      expect.equal(1.5, ddp.module.w.grad)
    end)
  end)

  it("protects a parameter that the model returns, and copies an expanded buffer", function()
    job.on_ranks(2, function(rank, _, device)
      local model = models.scalars({ "w" }, function(self) return self.w end, device)
      model:register_buffer("ids", lk.tensor({ rank + 1 }, { device = device }):expand({ 2 }))
      nn.DDP(model)():mul_(1 + 2 * rank):backward()
      assert.same({ 1, { 1, 1 } }, { model.w:item(), model.ids:tolist() })
    end)
  end)

  it("reduces within a subgroup", function()
    job.on_ranks(3, function(rank, _, device)
      local groups = { dist.new_group({ 0, 2 }), dist.new_group({ 1 }) }
      local ddp = nn.DDP(models.scale(device), { process_group = groups[rank % 2 + 1] })
      ddp(10 ^ rank):backward()
      expect.equal(rank == 1 and 10 or 50.5, ddp.module.w.grad)
    end)
  end)

  it("lets one rank evaluate alone", function()
    job.on_ranks(2, function(rank, _, device)
      local ddp = nn.DDP(models.scale(device))
      local before = dist.stats().collectives
      if rank == 0 then
        lk.no_grad(ddp, 5)
        lk.autograd.grad(ddp(5), ddp:parameters())
      end
      assert.equal(before, dist.stats().collectives)
      ddp(1 + 2 * rank):backward()
      expect.equal(2, ddp.module.w.grad)
    end)
  end)
end)

describe("DDP's buckets", function()
  it("fill in reverse order, the first to 1 MiB and the rest to the cap", function()
    local layers = nn.Sequential()
    for _ = 1, 8 do
      layers:append(nn.Linear(512, 256, { bias = false })) -- half a MiB
    end
    local names = {}
    for i, bucket in ipairs(nn.DDP(layers, { bucket_cap_mb = 2 }):buckets()) do
      names[i] = table.concat(bucket.names, " "):gsub(".weight", "")
    end
    assert.same({ "7 6", "5 4 3 2", "1 0" }, names)
  end)

  it("hold the gradients, so that a warm step allocates nothing for them", function()
    local ddp, x = nn.DDP(nn.Linear(1000, 1000)), lk.ones({ 1, 1000 })
    collectgarbage()
    local before = lk.memory_stats().live
    ddp(x):sum():backward()
    assert.is_true(lk.memory_stats().live - before < 100000)
    expect.equal(1, ddp.module.weight.grad:mean())
  end)
end)

describe("DDP refuses to train different models", function()
  it("when the ranks build them differently (R15)", function()
    job.on_ranks(2, function(rank)
      expect.raises(function() nn.DDP(nn.Linear(2, 3 + rank)) end, "weight (float32 [3, 2])", "rank 1", "[4, 2]")
      expect.raises(function() nn.DDP(nn.Linear(2, 3, { bias = rank == 1 })) end, "bias", "rank 0 has nothing")
      expect.raises(function() nn.DDP(models.scalars(rank == 0 and { "a", "b" } or { "b", "a" })) end, "parameter b")
    end)
  end)

  it("when a step would apply gradients that were never reduced (R8)", function()
    job.on_ranks(2, function(rank)
      local model = models.scale()
      local ddp, opt = nn.DDP(model), optim.SGD(model:parameters(), { lr = 0.5 })
      model(1 + 2 * rank):backward()
      expect.raises(function() opt:step() end, "gradient of w was never reduced", "allow_unsynced_step")
      ddp(0):backward()
      opt:step()
      expect.equal(0, model.w)
      ddp = nn.DDP(model, { allow_unsynced_step = true })
      opt:zero_grad()
      ddp.module(rank):backward()
      opt:step()
      expect.equal(-rank / 2, model.w)
    end)
  end)

  it("when a gradient dates from before the wrapping", function()
    local model = models.scale()
    model(1):backward()
    local ddp = nn.DDP(model)
    expect.raises(function() optim.SGD(ddp:parameters()):step() end, "never reduced")
    assert.equal(0, ddp:stats().reductions)
  end)

  it("when only one rank freezes a parameter", function()
    job.on_ranks(2, function(rank)
      local ddp = nn.DDP(models.scale())
      local y = ddp(1)
      ddp:requires_grad_(rank == 0)
      expect.raises(function() y:backward() end, "collective mismatch", "for DDP, bucket 1, backward 1, step 1",
        "Rank 0 and rank 1 train different parameters of this model")
    end)
  end)

  it("when ranks order a second wrapper's buckets differently", function()
    job.on_ranks(2, function(rank)
      nn.DDP(models.scale())
      local ddp = nn.DDP(nn.Linear(1, 1))
      ddp:set_layout({ rank == 0 and "weight" or "bias" })
      expect.raises(function() ddp(lk.ones({ 1, 1 })):sum():backward() end, "for DDP wrapper 2, bucket 1",
        "Rank 0 and rank 1", "ordered its buckets differently")
    end)
  end)

  it("when a parameter has no bucket (R8)", function()
    local function wrapped()
      local model = nn.Linear(1, 1)
      model.bias.requires_grad = false
      return nn.DDP(model), model
    end
    local ddp, model = wrapped()
    model.bias.requires_grad = true
    expect.raises(function() ddp(lk.ones({ 1 })) end, "bias was frozen when the model was wrapped")
    ddp, model = wrapped()
    model.weight = nn.Parameter(lk.ones({ 1, 1 }))
    expect.raises(function() ddp(lk.ones({ 1 })) end, "weight was replaced")
    ddp, model = wrapped()
    model.extra = { nn.Parameter(lk.ones({ 1 })) }
    expect.raises(function() ddp(lk.ones({ 1 })) end, "extra.0 was added")
    ddp, model = wrapped()
    model:to("float64")
    expect.raises(function() ddp(lk.ones({ 1 }, { dtype = "float64" })):backward() end, "weight was moved")
  end)

  it("when such a parameter is trained through ddp.module, or given its own gradient (R8)", function()
    for _, change in ipairs({
      function(model) model.w = nn.Parameter(lk.ones({})) end,
      function(model) model:to("float64") end,
    }) do
      local ddp = nn.DDP(models.scale())
      change(ddp.module)
      ddp.module(1):backward()
      expect.raises(function() optim.SGD(ddp:parameters()):step() end, "gradient of w was never", "wrap it again")
    end
    local ddp = nn.DDP(models.scale())
    local w, opt = ddp.module.w, optim.SGD(ddp:parameters(), { lr = 1 })
    w.grad = lk.autograd.grad(ddp(3), { w })[1]
    expect.raises(function() opt:step() end, "gradient of w was never reduced")
    opt:zero_grad()
    w.grad = dist.all_reduce(lk.autograd.grad(ddp(3), { w })[1], { op = "avg" })
    opt:step()
    expect.equal(-2, w)
  end)

  it("when a buffer's shape comes to differ", function()
    job.on_ranks(2, function(rank)
      local model = models.scale()
      model:register_buffer("cache", lk.zeros({ 1 }))
      local ddp = nn.DDP(model)
      model.cache = lk.zeros({ 2 + rank })
      expect.raises(function() ddp(1):backward() end, "buffer cache is float32 [2] on rank 0",
        "broadcast_buffers = false")
    end)
  end)

  it("when the ranks give different options", function()
    job.on_ranks(2, function(rank)
      expect.raises(function() nn.DDP(models.scale(), { find_unused_parameters = rank == 1 }) end,
        "different options", "rank 1 has", "find_unused_parameters = true")
    end)
  end)

  it("when a rank skips a backward but still steps (R18)", function()
    local result = job.attempt(2, function(rank)
      local ddp = nn.DDP(models.scale())
      local opt = optim.SGD(ddp:parameters())
      for step = 1, 3 do
        if rank == 0 or step ~= 2 then
          ddp(1):backward()
        end
        opt:step()
        opt:zero_grad()
      end
    end)
    assert.equal(1, result.status)
    expect.contains(result.stderr, "collective mismatch", "step 2", "step 3")
  end)
end)
