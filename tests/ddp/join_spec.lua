local expect = require("support.expect")
local job = require("support.job")
local models = require("support.models")
local lk = require("lockstep")
local nn, optim, dist = lk.nn, lk.optim, lk.dist

local function train(ddp, opt, batches, options, x)
  return ddp:join(function()
    for _ = 1, batches do
      opt:zero_grad()
      ddp(x or 1):backward()
      opt:step()
    end
    return batches
  end, options)
end

describe("ddp:join #device", function()
  it("lets a rank contribute zeros, and makes the ranks equal at the end (R13)", function()
    job.on_ranks(2, function(rank, _, device)
      for _, case in ipairs({ { 0.85 }, { 0.8, active = true }, { 0.76, momentum = 0.9 } }) do
        local ddp = nn.DDP(models.scale(device))
        local opt = optim.SGD(ddp:parameters(), { lr = 0.1, momentum = case.momentum })
        local options = { optimizer = case.momentum and opt, divide_by_active = case.active }
        assert.equal(1 + rank, train(ddp, opt, 1 + rank, options))
        expect.close(case[1], ddp.module.w)
        expect.close(case.active and 1 or 0.5, ddp.module.w.grad)
        if case.momentum then
          expect.close(1.4, opt:state_dict().state[1].momentum_buffer)
        end
      end
    end)
  end)

  it("goes on for many epochs, when rank 0 has no data, with buffers, hooks and unused parameters", function()
    job.on_ranks(3, function(rank, _, device)
      for _, hook in ipairs({ false, function(bucket) dist.all_reduce(bucket.buffer, { op = "avg" }) end }) do
        local model = models.scalars({ "w", "idle" }, function(self, x)
          self.calls:add_(1)
          return self.w * x
        end, device)
        model:register_buffer("calls", lk.zeros({}, { device = device }))
        local ddp = nn.DDP(model, { find_unused_parameters = true, bucket_cap_mb = 0 })
        local opt = optim.Adam(model:parameters(), { lr = 0.1 })
        if hook then
          ddp:register_comm_hook(hook)
        end
        for _, batches in ipairs({ { 0, 3, 1 }, { 2, 2, 2 }, { 1, 0, 4 } }) do
          train(ddp, opt, batches[rank + 1], { optimizer = opt, divide_by_active = true })
        end
        expect.close({ 0.1, 1, 9 }, { model.w:item(), model.idle:item(), model.calls:item() }, 1e-5)
        assert.same({ 9, 1 }, { opt:state_dict().state[1].step, ddp:stats().rebuilds })
      end
    end)
  end)

  it("counts what a rank had accumulated when it ran out, once", function()
    job.on_ranks(2, function(rank, _, device)
      local ddp, seen = nn.DDP(models.scale(device)), {}
      ddp:join(function()
        for i = 1, rank == 0 and 1 or 4 do
          local _ <close> = i % 2 == 1 and ddp:no_sync() or nil
          ddp(rank == 0 and 10 or 1):backward()
          if i % 2 == 0 then
            seen[#seen + 1] = ddp.module.w.grad:item()
            ddp:zero_grad()
          end
        end
      end)
      assert.same({ rank == 0 and {} or { 6, 1 }, {} }, { seen, models.grads(ddp) })
    end)
  end)

  it("keeps what earlier backwards reduced, when the gradients are not zeroed", function()
    job.on_ranks(2, function(rank, _, device)
      for expected, options in pairs({ [3] = {}, [4] = { divide_by_active = true } }) do
        local ddp = nn.DDP(models.linear({ "w", "first" }, device), { find_unused_parameters = true })
        ddp:join(function()
          for i = 1, 2 + 2 * rank do
            ddp({ w = 1, first = i == 1 and 5 or nil }):backward()
          end
        end, options)
        assert.same({ w = expected, first = 5 }, models.grads(ddp))
      end
    end)
  end)

  it("copies an optimizer's schedules too", function()
    job.on_ranks(2, function(rank, _, device)
      local ddp = nn.DDP(models.scale(device))
      local opt = optim.SGD(ddp:parameters(), { lr = 1 })
      local schedule = optim.lr_scheduler.LambdaLR(opt, function(step) return 1 / (1 + step) end)
      local function epoch()
        for _ = 0, 2 * rank do
          ddp(1):backward()
          opt:step()
          schedule:step()
        end
      end
      ddp:join(epoch, { optimizer = opt })
      schedule:step()
      assert.equal(1 / 5, opt.param_groups[1].lr)
      expect.raises(function() ddp:join(epoch) end, "{ optimizer = opt }")
    end)
  end)

  it("may be nested, for two wrappers", function()
    job.on_ranks(2, function(rank, _, device)
      local first, second = nn.DDP(models.scale(device)), nn.DDP(models.scale(device))
      first:join(function()
        second:join(function()
          for _ = 0, rank do
            first:zero_grad()
            second:zero_grad()
            second(first(3 + rank)):backward()
          end
        end)
      end)
      assert.same({ { w = 2 }, { w = 2 } }, { models.grads(first), models.grads(second) })
    end)
  end)

  it("leaves a failed backward to the ranks that have data", function()
    job.on_ranks(2, function(rank, _, device)
      local ddp = nn.DDP(models.linear({ "a", "b" }, device))
      ddp:join(function()
        if rank == 1 then
          expect.raises(function() ddp({ a = 1 }):backward() end, "no gradient to b")
          ddp({ a = 2, b = 4 }):backward()
        end
      end)
      assert.same({ a = 1, b = 2 }, models.grads(ddp))
    end)
  end)
end)

describe("ddp:join refuses", function()
  it("any other collective once a rank has run out", function()
    job.on_ranks(2, function(rank)
      local ddp = nn.DDP(models.scale())
      expect.raises(function()
        ddp:join(function() return rank == 1 and dist.all_reduce(lk.ones({ 1 })) end)
      end, "run out of data", "all_reduce")
    end)
  end)

  it("to leave an optimizer's state unequal", function()
    job.on_ranks(2, function(rank)
      local ddp = nn.DDP(models.scale())
      local opt = optim.Adam(ddp:parameters())
      train(ddp, opt, 2)
      expect.raises(function() train(ddp, opt, 1 + rank) end, "optimizer's state for w", "{ optimizer = opt }")
    end)
  end)

  it("bad arguments, and a join inside itself", function()
    local ddp = nn.DDP(models.scale())
    expect.raises(function() ddp:join() end, "must be a function")
    expect.raises(function() ddp:join(print, { optimiser = {} }) end, "did you mean 'optimizer'")
    expect.raises(function() ddp:join(print, { optimizer = { 1 } }) end, "must be an optimizer")
    expect.raises(function() ddp:join(function() ddp:join(print) end) end, "already in a join")
    assert.equal(5, ddp:join(function() return 5 end))
  end)
end)
