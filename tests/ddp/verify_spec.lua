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
      assert.equal("uneven batches", cause(mean_loss, nil, world + rank))
      assert.equal("random numbers", cause(mean_loss, nn.Dropout(0.5)))
      assert.equal("batch statistics", cause(mean_loss, nn.BatchNorm1d(4)))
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
        dist.verify({ model = ddp, batch = data, loss = function(model, x, y)
          return #x == 4 and mean_loss(model, F.dropout(x), y) or error("too many")
        end })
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
