-- Values and gradients against PyTorch's are in tests/ops/cases/normalisation.lua.
local expect = require("support.expect")
local job = require("support.job")
local lk = require("lockstep")
local target = require("support.target")
local nn = lk.nn

describe("BatchNorm #device", function()
  local on_device = { device = target.type }

  it("has PyTorch's state, in its order", function()
    local layer, names = nn.BatchNorm2d(2, on_device), {}
    for _, iterator in ipairs({ layer:named_parameters(), layer:named_buffers() }) do
      for name, value in iterator do
        names[#names + 1] = ("%s %s %s"):format(name, value.dtype, value:sum():item())
      end
    end
    assert.same({ "weight float32 2.0", "bias float32 0.0", "running_mean float32 0.0", "running_var float32 2.0",
      "num_batches_tracked int64 0" }, names)
    assert.same({}, nn.BatchNorm1d(2, { affine = false, track_running_stats = false }):state_dict())
    assert.equal("BatchNorm1d(2, eps = 0.001, momentum = 0.5)", tostring(nn.BatchNorm1d(2, 1e-3, 0.5)))
  end)

  it("R6: lets its statistics change between a forward and its backward", function()
    for _, training in ipairs({ true, false }) do
      local layer = nn.BatchNorm1d(1, { dtype = "float64", device = target.type, eps = 0 }):train(training)
      local x = lk.tensor({ { 1 }, { 3 } }, { dtype = "float64", device = target.type })
      local first = layer(x)
      local second = layer:train()(x * 2);
      (first[2] + second[2]):sum():backward()
      expect.close({ training and 2 or 4 }, layer.weight.grad)
    end
  end)

  it("loses no digits to a large mean", function()
    local y = nn.BatchNorm1d(1, on_device)(lk.tensor({ { 1 }, { 2 }, { 2 } }, on_device) + 1e7)
    expect.close({ -1.414182, 0.707091, 0.707091 }, y:flatten())
  end)

  it("refuses a wrong input, and leaves its statistics alone", function()
    local layer = nn.BatchNorm1d(2, on_device)
    for message, x in pairs({
      ["more than 1 value per channel"] = lk.ones({ 1, 2 }, on_device),
      ["has 3 channels, but running_mean has shape [2]"] = lk.ones({ 4, 3 }, on_device),
      ["expected shape [batch, channels] or"] = lk.ones({ 2 }, on_device),
      ["the input is float64"] = lk.ones({ 4, 2 }, on_device):double(),
      ["floating-point"] = lk.ones({ 4, 2 }, on_device):long(),
      ["different devices"] = lk.ones({ 4, 2 }, { device = "cpu:1" }),
    }) do
      expect.raises(function() layer(x) end, "BatchNorm1d", message)
    end
    expect.equal(0, layer.num_batches_tracked)
    expect.equal({ 0, 0 }, layer.running_mean)
    expect.close({ { 1, 1 } }, layer:eval()(lk.ones({ 1, 2 }, on_device)), 1e-5)
    expect.raises(function() nn.functional.batch_norm(lk.ones({ 2, 2 })) end, "unless training = true")
  end)
end)

--- The result and the gradients of a layer, as float64 on the CPU.
local function observe(forward, x, weight, bias, gradient)
  local leaves = { x:detach():requires_grad_(), weight:detach():requires_grad_(), bias:detach():requires_grad_() }
  local y = forward(table.unpack(leaves))
  y:backward({ gradient = gradient })
  local observed = { y:detach():to("float64", "cpu") }
  for i, leaf in ipairs(leaves) do
    observed[i + 1] = leaf.grad:to("float64", "cpu")
  end
  return observed
end

local function by_definition(x, weight, bias)
  local centred = x - x:mean({ 1, 3, 4 }, true)
  local inverse = (centred:square():mean({ 1, 3, 4 }, true) + 1e-5):rsqrt()
  return centred * inverse * weight:view({ -1, 1, 1 }) + bias:view({ -1, 1, 1 })
end

local function fused(x, weight, bias)
  return nn.functional.batch_norm(x, nil, nil, weight, bias, true)
end

describe("the fused BatchNorm #device", function()
  it("follows the definition in both formats, at sizes that do and do not fill packs and blocks", function()
    lk.manual_seed(1)
    for _, shape in ipairs({
      { 3, 16, 4, 4 }, { 2, 5, 3, 3 }, { 2, 300, 2, 2 }, { 2, 2, 130, 130 }, { 9, 8, 31, 17 },
    }) do
      for dtype, tolerance in pairs({ float64 = 1e-11, float32 = 1e-5, bfloat16 = 5e-3 }) do
        -- Most of this gradient cancels, which would expose a part of it that was rounded alone.
        local x, gradient = (lk.randn(shape) + 3):to(dtype), (lk.randn(shape) + 30):to(dtype)
        local vectors = lk.randn({ 2, shape[2] }):to(dtype == "float64" and dtype or "float32")
        local expected = observe(by_definition, x:double(), vectors[1]:double(), vectors[2]:double(), gradient:double())
        vectors = vectors:to(target.type)
        for _, format in ipairs({ "contiguous_format", "channels_last" }) do
          local actual = observe(fused, x:to(target.type, { memory_format = format }), vectors[1], vectors[2], gradient)
          for i, right in ipairs(expected) do
            local error = ((actual[i] - right):abs():max() / right:abs():max()):item()
            assert(error < tolerance, ("result %d of %s %s is off by %g"):format(i, dtype, format, error))
          end
        end
      end
    end
  end)

  it("finds the variance of a channel whose first value is its only outlier", function()
    local x, layer = lk.zeros({ 20000, 1 }), nn.BatchNorm1d(1, { momentum = 1, device = target.type })
    x[1] = 1234.567
    layer(x:to(target.type))
    expect.close(1, layer.running_var[1] / x:double():var():item(), 1e-6)
  end)

  it("updates running statistics that are strided, and refuses ones that require a gradient", function()
    local x, both = lk.tensor({ { 1, 10 }, { 3, 14 } }, { device = target.type }), lk.zeros({ 2, 2 }):to(target.type)
    nn.functional.batch_norm(x, both:select(2, 1), both:select(2, 2), { training = true, momentum = 0.5 })
    expect.close({ { 1, 1 }, { 6, 4 } }, both)
    expect.raises(function()
      nn.functional.batch_norm(x, both[1]:clone():requires_grad_(), both[2], { training = true })
    end, "cannot be modified in place")
  end)
end)

describe("SyncBatchNorm #device", function()
  it("R17: pools unequal and empty batches, and is silent in evaluation", function()
    job.on_ranks(2, function(rank, _, device)
      local function rows(...)
        return lk.tensor(select(rank + 1, ...), { device = device }):unsqueeze(2)
      end
      local layer = nn.SyncBatchNorm(1):to(device)
      layer(rows({ 1 }, { 2, 3, 6 }))
      expect.close({ 0.3, 1.366667 }, lk.cat({ layer.running_mean, layer.running_var }))

      layer:reset_running_stats()
      expect.close(rank == 0 and { -0.999995, 0.999995 } or {}, layer(rows({ 1, 3 }, {})):flatten())
      layer(rows({}, {}))
      expect.raises(function() layer(rows({}, { 5 })) end, "more than 1 value per channel", "over all ranks")
      expect.close({ 0.2, 1.1 }, lk.cat({ layer.running_mean, layer.running_var }))

      local y = layer(rows({ 1 }, { 2, 2 }) + 1e7)
      expect.close(rank == 0 and { -1.414182 } or { 0.707091, 0.707091 }, y:flatten())

      local before = lk.dist.stats().collectives
      layer:eval()(rows({ 1 }, { 2 }))
      assert.equal(before, lk.dist.stats().collectives)
    end)
  end)

  it("gives under DDP the gradients and statistics of one process on the whole batch", function()
    job.on_ranks(3, function(rank, _, device)
      local function build()
        lk.manual_seed(1)
        return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.BatchNorm1d(12),
          nn.Linear(12, 1)):to("float64", device)
      end
      local alone, ddp = build(), nn.DDP(nn.SyncBatchNorm.convert_sync_batchnorm(build()))
      for _, sizes in ipairs({ { 2, 2, 2 }, { 1, 0, 5 }, { 0, 6, 0 } }) do
        local x = lk.randn({ 6, 3, 2, 2 }, { dtype = "float64", device = device })
        local own = x:split(sizes)[rank + 1]
        alone(x):sin():mean():backward()
        lk.dist.global_mean(ddp(own):sin():sum(), #own):backward()
        for i, parameter in ipairs(alone:parameters()) do
          expect.close(parameter.grad, ddp:parameters()[i].grad, 1e-10)
        end
        for name, value in pairs(alone:state_dict()) do
          expect.close(value, ddp:state_dict()[name], 1e-10)
        end
      end
    end)
  end)

  it("pools over its process_group only", function()
    job.on_ranks(3, function(rank, _, device)
      local pair, single = lk.dist.new_group({ 0, 2 }), lk.dist.new_group({ 1 })
      local layer = rank == 1 and nn.SyncBatchNorm(1, { process_group = single })
        or nn.SyncBatchNorm.convert_sync_batchnorm(nn.BatchNorm1d(1), pair)
      layer:to(device)(lk.full({ 2, 1 }, rank ^ 2, { device = device }))
      expect.close({ rank == 1 and 0.1 or 0.2 }, layer.running_mean)
    end)
  end)

  it("converts layers where they stand", function()
    local model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.BatchNorm1d(2, { eps = 0.5 }):eval()))
    local weight = model[2][1].weight
    assert.equal(model, nn.SyncBatchNorm.convert_sync_batchnorm(model))
    local layer = model[2][1]
    assert.same({ "Linear", "SyncBatchNorm", 0.5, false },
      { model[1].class_name, layer.class_name, layer.eps, layer.training })
    assert.equal(weight, layer.weight)
    expect.raises(function() nn.SyncBatchNorm:convert_sync_batchnorm(model) end, "with a dot")
  end)
end)
