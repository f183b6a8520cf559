-- The channels-last format changes where elements lie, and never a value. tests/ops/reference_spec.lua runs each op's
-- cases in it too.
local expect = require("support.expect")
local job = require("support.job")
local lk = require("lockstep")
local process = require("support.process")
local target = require("support.target")
local nn, F = lk.nn, lk.nn.functional

local LAST = { memory_format = "channels_last" }

local function is_last(x)
  return x:is_contiguous(LAST) and not x:is_contiguous()
end

describe("a tensor with channels last #device", function()
  local function images()
    return lk.arange(0, 120):reshape({ 2, 3, 4, 5 }):to("float32", target.type)
  end

  it("holds the same values, with each point's channels side by side", function()
    local x = images()
    for _, y in ipairs({ x:to(LAST), x:contiguous(LAST), x:clone({ memory_format = lk.channels_last }) }) do
      expect.equal(x, y)
      assert.is_true(is_last(y))
      assert.same({ 0, 20, 40, 1 }, y:permute({ 1, 3, 4, 2 }):view({ -1 }):narrow(1, 1, 4):tolist())
      assert(rawequal(y, y:to(LAST)) and rawequal(y, y:contiguous(LAST)))
      assert.is_true(y:contiguous():is_contiguous() and y:to({ memory_format = "contiguous_format" }):is_contiguous())
    end
    local volumes = { memory_format = "channels_last_3d" }
    assert.is_true((x:unsqueeze(3):to(volumes) * 2):is_contiguous(volumes))
  end)

  it("passes the format on to results and to their gradients", function()
    local other, column = images(), lk.ones({ 3, 1, 1 }, { device = target.type })
    for name, fn in pairs({
      relu = lk.relu,
      clone = lk.clone,
      cast = function(x) return x:to("bfloat16") end,
      move = function(x) return x:to("cpu:1"):to(target.type) end,
      mixed = function(x) return other + x end,
      broadcast = function(x) return x * column end,
      twice = function(x) return x:exp() + x end,
      in_place = function(x) return (x * 2):relu_() end,
      joined = function(x) return lk.cat({ x, x }, 2):tanh() end,
      dropout = function(x) return F.dropout(x, 0.5) end,
      normalised = nn.BatchNorm2d(3, { device = target.type }),
      maxima = nn.MaxPool2d(2),
      means = nn.AdaptiveAvgPool2d(2),
      convolution = function(x) return F.conv2d(x, other:narrow(3, 1, 2), { padding = 1 }) end,
    }) do
      local x, gradient = images():to(LAST):requires_grad_() * 0.01, nil
      x:register_hook(function(arrived) gradient = arrived end)
      local y = fn(x)
      y:sin():sum():backward()
      assert(is_last(y), name)
      assert(name == "move" or gradient:permute({ 1, 3, 4, 2 }):is_contiguous(), name .. "'s gradient")
    end
  end)

  it("is not made by permute alone, until it is asked for", function()
    local pixels = lk.ones({ 2, 4, 5, 3 }, { device = target.type })
    local x = pixels:permute({ 1, 4, 2, 3 })
    local asked = x:contiguous(LAST)
    assert.same({ true, true, true }, { is_last(x), (x * 2):is_contiguous(), is_last(asked * 2) })
    asked:zero_()
    assert.equal(0, pixels:sum():item()) -- Nothing was copied.
  end)

  it("names a wrong format", function()
    expect.raises(function() images()[1]:to(LAST) end, "needs 4 dimensions, got shape [3, 4, 5]")
    expect.raises(function() images():to({ memory_format = "nhwc" }) end, '"channels_last"', 'got "nhwc"')
    expect.raises(function() nn.Linear(2, 2):to({ memory_format = "channel_last" }) end, 'got "channel_last"')
    expect.raises(function() images():is_contiguous({ memory_format = "last" }) end, 'got "last"')
    assert.is_false(images()[1]:is_contiguous(LAST))
  end)
end)

local function network(device)
  lk.manual_seed(1)
  return nn.Sequential(nn.Conv2d(3, 4, 3, { padding = 1 }), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2),
    nn.Conv2d(4, 6, 2, { groups = 2 }), nn.AvgPool2d(2, 1), nn.Flatten(), nn.Linear(24, 2)):to("float64", device)
end

local function trainer(model, optimizer)
  return function(x)
    optimizer:zero_grad()
    model(x):square():mean():backward()
    nn.utils.clip_grad_norm_(model:parameters(), 0.1)
    optimizer:step()
  end
end

local function sgd(model)
  return lk.optim.SGD(model:parameters(), { lr = 0.5, momentum = 0.9 })
end

local function expect_same_state(expected, actual)
  for name, value in pairs(expected:state_dict()) do
    expect.close(value, actual:state_dict()[name], 1e-9)
  end
end

describe("a module with channels last #device", function()
  it("converts its filters where they stand, and back", function()
    local model = network("cpu")
    local weight = model[1].weight
    assert.equal(model, model:to(target.type, LAST):to("float32"))
    assert.same({ true, true, true }, { rawequal(weight, model[1].weight), is_last(weight), weight.requires_grad })
    assert.is_true(is_last(model[1](lk.ones({ 2, 3, 4, 4 }, { device = target.type }))))
    expect_same_state(network("cpu"):to("float32"), model:to({ memory_format = "contiguous_format" }))
    assert.is_true(weight:is_contiguous())
  end)

  it("trains as a row-major one does, also when it is captured", function()
    local plain, last = network(target.type), network(target.type):to(LAST)
    local train_plain, train_last = trainer(plain, sgd(plain)), lk.capture(trainer(last, sgd(last)))
    for _ = 1, 5 do
      local x = lk.randn({ 2, 3, 8, 8 }, { dtype = "float64", device = target.type })
      train_plain(x)
      train_last(x:to(LAST))
    end
    expect_same_state(plain, last)
    assert.is_true(is_last(last[1].weight))
  end)

  it("matches one process under DDP, whichever ranks use it, and resumes in the other format", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/state.safetensors"
    job.on_ranks(2, function(rank, _, device)
      local alone = network(device)
      local train_alone = trainer(alone, sgd(alone))
      for phase, uses_it in ipairs({ true, rank == 1, false, true }) do
        local model = nn.SyncBatchNorm.convert_sync_batchnorm(network(device))
        local ddp = nn.DDP(uses_it and model:to(LAST) or model)
        local state = { model = ddp, optimizer = sgd(ddp) }
        lk.dist.load_checkpoint(path, state, { missing_ok = phase == 1 })
        for _ = 1, 2 do
          local x = lk.randn({ 4, 3, 8, 8 }, { dtype = "float64", device = device })
          train_alone(x)
          trainer(ddp, state.optimizer)(x:chunk(2)[rank + 1])
        end
        expect_same_state(alone, ddp)
        assert.equal(uses_it, is_last(model[1].weight))
        lk.dist.save_checkpoint(path, state)
      end
    end)
  end)
end)
