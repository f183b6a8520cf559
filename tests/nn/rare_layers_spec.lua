-- What fixtures cannot show of the layers that load on first use: random draws, autocast, ranks and capture.
local capture = require("backends.capture")
local expect = require("support.expect")
local gpu = require("backends.gpu")
local job = require("support.job")
local lk = require("lockstep")
local process = require("support.process")
local target = require("support.target")
local nn, F, dist = lk.nn, lk.nn.functional, lk.dist

local function randn(...)
  return lk.randn(...):to(target.type)
end

describe("the random layers #device", function()
  before_each(function()
    lk.manual_seed(3)
  end)

  it("gumbel_softmax draws classes with their probabilities, and passes the soft gradient through", function()
    local logits = lk.tensor({ 0.1, 0.2, 0.7, 0 }):log():to(target.type):expand({ 4000, 4 })
    local samples = F.gumbel_softmax(logits, 0.3, true)
    expect.close({ 0.1, 0.2, 0.7, 0 }, samples:mean(1), 0.025)
    assert.is_true((samples:eq(0) | samples:eq(1)):all() and samples:sum(2):eq(1):all())
    local grads = {}
    for i, hard in ipairs({ false, true }) do
      lk.manual_seed(4)
      local x = randn(2, 3):requires_grad_()
      F.gumbel_softmax(x, { tau = 2, hard = hard }):select(2, 1):sum():backward()
      grads[i] = x.grad
    end
    assert.is_true(grads[1]:ne(0):all())
    expect.close(grads[1], grads[2])
  end)

  it("drop whole channels, with or without a batch", function()
    for layer, shape in pairs({ [nn.Dropout1d(0.75)] = { 400, 3 }, [nn.Dropout3d(0.75)] = { 20, 20, 3, 1, 1 } }) do
      local y = layer(lk.ones(shape):to(target.type)):reshape({ 400, 3 })
      expect.equal(y:select(2, 1), y:select(2, 3))
      expect.close({ 0.75, 4 }, { y:eq(0):float():mean():item(), y:max():item() }, 0.06)
    end
  end)

  it("alpha dropout keeps the mean and the variance, and rrelu draws its slopes evenly", function()
    for _, layer in ipairs({ nn.AlphaDropout(0.3), nn.FeatureAlphaDropout(0.3) }) do
      local y = layer(randn(100, 100, 2))
      expect.close({ 0, 1 }, { y:mean():item(), y:var():item() }, 0.04)
      local dropped = y:flatten():sort()[4000] -- they share one value, which is near the least
      expect.close(0.3, y:eq(dropped):float():mean():item(), 0.03)
    end
    local slopes = -nn.RReLU(0.2, 0.4)(-lk.ones(4000):to(target.type))
    expect.close({ 0.2, 0.3, 0.4 }, { slopes:min():item(), slopes:mean():item(), slopes:max():item() }, 0.005)
  end)
end)

describe("attention layers #device", function()
  it("are causal with no mask, and heed a mask as well", function()
    local layer, x = nn.MultiheadAttention(4, 2):to(target.type), randn(3, 2, 4)
    local later = lk.ones(3, 3, { dtype = "bool", device = target.type }):triu(1)
    local far = later:triu(2):t()
    for _, need_weights in ipairs({ true, false }) do
      local function attend(mask, is_causal)
        return (layer(x, x, x, { attn_mask = mask, is_causal = is_causal, need_weights = need_weights }))
      end
      expect.close(attend(later), attend(nil, true))
      expect.close(attend(later | far), attend(far, true))
      expect.equal(lk.zeros(3, 2, 4), attend(later | ~later))
      assert.is_true(attend():is_contiguous())
    end
  end)

  it("name a mask of the wrong kind, and inputs that lack batch_first", function()
    local layer, x = nn.TransformerEncoderLayer(4, 2), lk.ones(2, 3, 4)
    expect.raises(function() layer(x, { src_key_padding_mask = lk.ones(2, 3):bool() }) end,
      "key_padding_mask must have shape [3, 2], got [2, 3]", "layer self_attn")
    expect.raises(function() layer(x, lk.ones(2, 2):long()) end, "attn_mask must be bool", "may not look")
    expect.raises(function() nn.MultiheadAttention(4, 3) end, "4 features do not divide into 3 heads")
  end)
end)

describe("the rarer layers under autocast #device", function()
  it("give PyTorch's dtypes, and float32's values roughly", function()
    local x, on_device = randn(2, 4, 4, 4), { device = target.type }
    local grid, labels = randn(2, 2, 2, 2), lk.tensor({ 0, 3 }, { dtype = "int64", device = target.type })
    for _, row in ipairs({
      { "float32", nn.GroupNorm(2, 4, on_device) },
      { "bfloat16", nn.InstanceNorm2d(4, { affine = true, track_running_stats = true, device = target.type }) },
      { "bfloat16", nn.PReLU(4, on_device) },
      { "float32", nn.Upsample({ scale_factor = 2, mode = "bilinear" }) },
      { "float32", function(h) return F.grid_sample(h, grid) end },
      { "float32", function(h) return F.kl_div(h, h:softmax(2):to(h.dtype)) + F.huber_loss(h, -h) end },
      { "float32", function(h) return F.multi_margin_loss(h:flatten(2), labels) end },
      { "float32", nn.Sequential(nn.Flatten(2, 3), nn.TransformerEncoderLayer(4, 2, 8, 0, on_device)) },
      { "bfloat16", nn.utils.weight_norm(nn.Linear(4, 4, on_device)) },
    }) do
      local y = lk.autocast("bfloat16", row[2], x:bfloat16())
      assert.equal(row[1], y.dtype)
      expect.close(row[2](x), y:float(), 0.1)
    end
  end)
end)

--- A model with many of the layers, for rows of 16 numbers.
local function model_of_many(device)
  lk.manual_seed(1)
  return nn.Sequential(nn.utils.weight_norm(nn.Linear(16, 16)), nn.Unflatten(2, { 4, 2, 2 }), nn.GroupNorm(2, 4),
    nn.PReLU(4), nn.Upsample({ scale_factor = 1.5, mode = "bicubic" }), nn.InstanceNorm2d(4, { affine = true }),
    nn.ReflectionPad2d({ 1, 0, 1, 0 }), nn.Unfold(2), nn.Fold(4, 2), nn.PixelShuffle(2), function(x)
      return F.grid_sample(x, F.affine_grid(x:flatten(2):narrow(2, 1, 6):view({ #x, 2, 3 }), { #x, 1, 4, 8 }))
    end, nn.Flatten(2, 3), nn.MaxPool1d(2), nn.TransformerEncoderLayer(4, 2, 8, 0, { batch_first = true }),
    nn.Mish(), nn.Flatten(), nn.utils.spectral_norm(nn.Linear(16, 4))):to(device, "float64")
end

--- Each is a mean over the rows of z, whose labels are y.
local LOSSES = {
  function(z, y) return F.kl_div(z:log_softmax(2), F.one_hot(y, 4):double(), { reduction = "batchmean" }) end,
  function(z, y) return F.kl_div(z:log_softmax(2), F.one_hot(y, 4):double()) end,
  function(z, y) return nn.HuberLoss({ delta = 0.3 })(z, y:unsqueeze(2):double()) end,
  function(z, y) return F.poisson_nll_loss(z, y:unsqueeze(2)) end,
  function(z, y) return F.gaussian_nll_loss(z, y:unsqueeze(2), z:exp()) end,
  function(z, y) return F.margin_ranking_loss(z:select(2, 1), z:select(2, 2), y % 2 * 2 - 1, 1) end,
  function(z, y) return F.hinge_embedding_loss(z:select(2, 1), y % 2 * 2 - 1) end,
  function(z, y) return F.soft_margin_loss(z:select(2, 1), y % 2 * 2 - 1) end,
  function(z, y) return F.cosine_embedding_loss(z, z:cos(), y % 2 * 2 - 1, -1) end,
  function(z) return F.triplet_margin_loss(z, z:cos(), z:sin()) end,
  function(z) return F.triplet_margin_with_distance_loss(z, z:cos(), z:sin()) end,
  function(z, y) return F.multi_margin_loss(z, y) end,
  function(z, y) return F.multilabel_margin_loss(z, lk.stack({ y, y - 1, y - 2, y - 3 }, 2)) end,
  function(z, y) return F.multilabel_soft_margin_loss(z, F.one_hot(y, 4)) end,
}

local function rows_of(count, width, device)
  return (lk.arange(0, count * width):double() * 0.7):sin():view({ count, width }):to(device),
    (lk.arange(0, count) % 4):to(device)
end

describe("the rarer layers on two ranks #device", function()
  local function own_rows(tensor, first_count)
    return dist.rank() == 0 and tensor:narrow(1, 1, first_count) or
      tensor:narrow(1, first_count + 1, #tensor - first_count)
  end

  it("weigh each loss's mean by its count, even on a rank with no rows", function()
    job.on_ranks(2, function(_, _, device)
      lk.manual_seed(1)
      local alone = nn.Linear(3, 4):to(device, "float64")
      local ddp, x, y = nn.DDP(alone:clone()), rows_of(7, 3, device)
      for _, loss in ipairs(LOSSES) do
        alone:zero_grad()
        loss(alone(x), y):backward()
        for _, count in ipairs({ 2, 7 }) do
          ddp:zero_grad()
          loss(ddp(own_rows(x, count)), own_rows(y, count)):backward()
          expect.close(alone.weight.grad, ddp.module.weight.grad, 1e-12)
        end
      end
    end)
  end)

  it("train as one process does, across a checkpoint", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/model.safetensors"
    job.on_ranks(2, function(_, _, device)
      local x, y = rows_of(5, 16, device)
      local function train(model, inputs, labels)
        local opt = lk.optim.SGD(model:parameters(), { lr = 0.1 })
        for _ = 1, 3 do
          LOSSES[1](model(inputs), labels):backward()
          nn.utils.clip_grad_value_(model:parameters(), 0.05)
          opt:step()
          opt:zero_grad()
        end
        return model:state_dict()
      end
      local alone, first, second = model_of_many(device), nn.DDP(model_of_many(device)), nn.DDP(model_of_many(device))
      train(alone, x, y)
      train(first, own_rows(x, 2), own_rows(y, 2))
      dist.save_checkpoint(path, { model = first })
      dist.load_checkpoint(path, { model = second })
      local expected = train(alone, x, y)
      for name, tensor in pairs(train(second, own_rows(x, 2), own_rows(y, 2))) do
        expect.close(expected[name], tensor, 1e-10)
      end
    end)
  end)

  it("let the first rank's instance statistics win, and refuse to clip a gradient that was not reduced", function()
    job.on_ranks(2, function(rank, _, device)
      local ddp = nn.DDP(nn.InstanceNorm1d(1, { affine = true, track_running_stats = true, momentum = 1 }):to(device))
      local x = lk.tensor({ { { rank, 4 } } }, { device = device })
      for _ = 1, 3 do
        ddp(x):sum():backward()
      end
      expect.equal({ 2 }, ddp.module.running_mean)
      ddp:no_sync(function() ddp(x):sum():backward() end)
      expect.raises(function() nn.utils.clip_grad_value_(ddp:parameters(), 1) end, "clip_grad_value_: ")
    end)
  end)
end)

describe("clip_grad_value_ #device", function()
  it("clamps each gradient, and passes over a missing one", function()
    local x = nn.Parameter(randn(3))
    x.grad = lk.tensor({ -3, 0.5, 2 }, { device = target.type })
    nn.utils.clip_grad_value_({ nn.Parameter(randn(1)), x }, 1)
    expect.equal({ -1, 0.5, 1 }, x.grad)
  end)
end)

describe("the rarer layers in lk.capture #device", function()
  local on_cuda = gpu.spec_makers(it, pending)

  on_cuda("are replayed, with the results of ordinary calls", function()
    local x, y = rows_of(3, 16, "cuda")
    local results = {}
    local runs = capture.compare(function(wrap)
      local model = model_of_many("cuda")
      local opt = lk.optim.SGD(model:parameters(), { lr = 0.1 })
      local step = wrap(function(inputs, labels)
        opt:zero_grad()
        local loss = LOSSES[12](F.gumbel_softmax(model(inputs)), labels)
        loss:backward()
        opt:step()
        return loss
      end)
      local losses = {}
      for i = 1, 5 do
        losses[i] = step(x + i, y):item()
      end
      results[#results + 1] = losses -- the gradient of grid_sample is summed in no fixed order
    end)
    assert.equal(2, runs)
    expect.close(results[1], results[2], 1e-10)
  end)
end)
