local expect = require("support.expect")
local job = require("support.job")
local models = require("support.models")
local lk = require("lockstep")
local nn, F, dist = lk.nn, lk.nn.functional, lk.dist

local function batch(rank, device, rows)
  lk.manual_seed(100 + rank)
  return { lk.randn({ rows or 4, 6 }, { device = device }), lk.randn({ rows or 4, 4 }, { device = device }) }
end

local function mean_loss(model, x, y) return F.mse_loss(model(x), y) end

local function contrast(gather)
  return function(model, x)
    local z = model(x)
    return z:matmul(gather(z):t()):tanh():mean()
  end
end

describe("dist.verify #device", function()
  it("passes right steps, however they are written", function()
    job.on_ranks(3, function(rank, _, device)
      local ddp = nn.DDP(models.perceptron(0, device))
      for rows, loss in pairs({
        [2] = mean_loss,
        [5 + rank] = mean_loss,
        [3] = contrast(dist.all_gather),
        [10 + rank] = function(model, x) return dist.global_mean((model(x) ^ 2):sum(), #x) end,
        [20] = function(model, x, y)
          model:no_sync(function() mean_loss(model, x, y):backward() end)
          model:sync()
        end,
      }) do
        local ok, report = dist.verify({ model = ddp, loss = loss, batch = batch(rank, device, rows), quiet = true })
        assert(ok, tostring(report))
        assert.equal(6, #report.parameters)
      end
    end)
  end)

  it("names the likely cause of each wrong one, on every rank", function()
    job.on_ranks(2, function(rank, world, device)
      local function cause(loss, layer, rows)
        local ddp = nn.DDP(nn.Sequential(models.perceptron(0, device), layer or nn.Identity()):to(device))
        local ok, report = dist.verify({ model = ddp, loss = loss, batch = batch(rank, device, rows), quiet = true })
        assert.is_false(ok)
        return report.parameters["0.0.weight"].cause
      end
      assert.equal("off by the world size: too small", cause(function(model, x) return model(x):sum() end))
      assert.equal("off by the world size: too large",
        cause(function(...) return mean_loss(...) * dist.world_size() end))
      assert.equal("never reduced", cause(function(model, ...) return mean_loss(model.module, ...) end))
      assert.equal("cross-rank terms lost", cause(contrast(function(z) return z end)))
      assert.equal("cross-rank terms lost", cause(function(model, x)
        local z = model(x)
        local parts = dist.all_gather(z:detach()):chunk(dist.world_size(), 1)
        parts[dist.rank() + 1] = z
        return z:matmul(lk.cat(parts, 1):t()):tanh():mean()
      end))
      assert.equal("uneven batches",
        cause(function(model, x) return model(x):square():sum() / #x end, nil, world + rank))
      assert.equal("random numbers", cause(mean_loss, nn.Dropout(0.5)))
      assert.equal("batch statistics", cause(mean_loss, nn.BatchNorm1d(4)))
    end)
  end)

  it("sees parameters outside the wrapper, and leaves their gradients alone", function()
    job.on_ranks(2, function(rank, _, device)
      local ddp, head = nn.DDP(models.perceptron(0, device)), nn.Linear(4, 4):to(device)
      local temperature = lk.ones({}, { device = device }):requires_grad_()
      local function scaled(z) return head(z) / temperature end
      local function check(optimizer)
        local function loss(model, x, y) return F.mse_loss(scaled(model(x)), y) end
        return dist.verify({
          model = ddp,
          loss = loss,
          batch = batch(rank, device),
          optimizer = optimizer,
          quiet = true
        })
      end
      local ok, report = check()
      assert.same({ false, 9, true }, { ok, #report.parameters, report.parameters["0.weight"].ok })
      assert.equal("never reduced", report.parameters.temperature.cause)
      assert.equal("never reduced", report.parameters["head.weight"].cause)

      ok, report = check(lk.optim.SGD({ { params = ddp:parameters() }, { params = { temperature } } }, { lr = 0.1 }))
      assert.same({ false, 7, "never reduced" }, { ok, #report.parameters, report.parameters.temperature.cause })
      assert(check(lk.optim.SGD({ { params = ddp:parameters() }, { params = { temperature }, per_rank = true } })))
      assert.same({ 1 }, { temperature:item(), temperature.grad, head.weight.grad })
    end)
  end)

  it("compares the weights after a step, which then leaves no trace", function()
    job.on_ranks(2, function(rank, _, device)
      local function train(verifies)
        -- The bias before the norm has a gradient of pure rounding error, which Adam turns into a whole step.
        local ddp = nn.DDP(nn.Sequential(models.perceptron(0, device), nn.SyncBatchNorm(4)):to(device))
        local optimizer = lk.optim.AdamW(ddp:parameters(), { lr = 0.1 })
        local given = { model = ddp, loss = mean_loss, batch = batch(rank, device), optimizer = optimizer }
        given.quiet = true
        for _ = 1, 3 do
          if verifies then
            local ok, report = dist.verify(given)
            assert(ok, tostring(report))
          end
          mean_loss(ddp, table.unpack(given.batch)):backward()
          optimizer:step()
          optimizer:zero_grad()
        end
        return ddp:parameters()[1]:tolist(), given
      end
      local weights, given = train(true)
      assert.same(train(false), weights)

      given.optimizer.param_groups[1].lr = 0.1 + rank
      local ok, report = dist.verify(given)
      assert.is_false(ok)
      expect.contains(tostring(report), "gradients and steps", "differs after the step: the ranks step differently")

      local Scaled = lk.optim.Optimizer:extend("Scaled", { lr = 0.1 })
      function Scaled.update(_, parameter, gradient, _, group)
        parameter:sub_(gradient * group.lr * dist.world_size())
      end

      given.optimizer = Scaled(given.model:parameters())
      assert.equal("one process steps differently", select(2, dist.verify(given)).parameters[1].cause)
    end)
  end)

  it("pads further the batches that each rank padded to its own length", function()
    job.on_ranks(3, function(rank, _, device)
      lk.manual_seed(0)
      local ddp = nn.DDP(nn.Sequential(nn.Embedding(9, 5), nn.Tanh(), nn.Linear(5, 9)):to(device))
      lk.manual_seed(rank)
      local length = ({ 4, 7, 2 })[rank + 1]
      local ids = lk.randint(0, 8, { 3, length }):to(device)
      local mask = lk.arange(0, length):lt(lk.tensor({ { length }, { length - 1 }, { 1 } })):to(device)
      local function padded(value) return ids:masked_fill(mask:logical_not(), value) end
      local function check(loss, ...)
        local ok, report = dist.verify({ model = ddp, loss = loss, batch = { ... }, quiet = true })
        return ok or report.parameters[1].cause
      end
      local function scored(ignore_index)
        return function(model, x, y)
          return F.cross_entropy(model(x):flatten(1, 2), (y or x):flatten(), { ignore_index = ignore_index })
        end
      end
      local function masked(model, given)
        return dist.global_mean((model(given.ids):sum(3):square() * given.mask):sum(), given.mask:sum())
      end
      assert.is_true(check(scored(-100), padded(0), padded(-100)))
      assert.is_true(check(scored(-100), ids, ids)) -- no row shows what the padding is
      assert.is_true(check(scored(8), padded(8)))
      assert.is_true(check(masked, { ids = padded(8), mask = mask }))
      assert.is_true(check(scored(-100), ids:narrow(1, 1, rank), padded(-100):narrow(1, 1, rank)))
      assert.equal("padding counts", check(function(model, x) return model(x):square():mean() end, ids))
    end)
  end)

  it("leaves gradients, marks, buffers and random state as it found them, even on an error", function()
    job.on_ranks(2, function(rank, _, device)
      local ddp = nn.DDP(nn.Sequential(models.perceptron(0, device), nn.SyncBatchNorm(4)):to(device))
      local data = batch(rank, device)
      ddp:no_sync(function() mean_loss(ddp, table.unpack(data)):backward() end)
      local function state()
        local values = { require("lockstep.random").state() }
        for name, tensor in pairs(ddp:state_dict()) do
          values[name] = tensor:tolist()
        end
        for i, parameter in ipairs(ddp:parameters()) do
          values[i + 1] = parameter.grad:tolist()
        end
        return values
      end
      local before = state()
      assert(dist.verify({ model = ddp, loss = mean_loss, batch = data, quiet = true }))

      expect.raises(function()
        dist.verify({
          model = ddp,
          batch = data,
          loss = function(model, x, y)
            return #x == 4 and mean_loss(model, F.dropout(x), y) or error("too many")
          end,
        })
      end, "failed as one process", "too many")
      assert.same(before, state())
      expect.raises(function() lk.optim.SGD(ddp:parameters()):step() end, "never reduced")
    end)
  end)
end)

describe("clip_grad_norm_ #device", function()
  local device = require("support.target").type

  it("scales all gradients by their joint norm", function()
    for norm_type, norm in pairs({ [1] = 19, [2] = 13, [math.huge] = 12 }) do
      local model = models.linear({ "a", "b", "c", "unused" }, device)
      model({ a = 3, b = -4, c = 12 }):backward()
      expect.close(norm, nn.utils.clip_grad_norm_(model:parameters(), 100, { norm_type = norm_type }))
      expect.equal(-4, model.b.grad)
      expect.close(norm, nn.utils.clip_grad_norm_(model:parameters(), 0.5, { norm_type = norm_type }))
      expect.close(-2 / norm, model.b.grad)
    end
  end)

  it("refuses gradients that are unreduced, or on request not finite", function()
    local ddp = nn.DDP(models.scale(device))
    expect.equal(0, nn.utils.clip_grad_norm_(ddp:parameters(), 1))
    ddp.module(math.huge):backward()
    expect.raises(function() nn.utils.clip_grad_norm_(ddp:parameters(), 1) end, "gradient of w was never reduced")
    ddp:sync()
    expect.raises(function() nn.utils.clip_grad_norm_(ddp.module.w, 1, { error_if_nonfinite = true }) end, "is inf")
  end)
end)
