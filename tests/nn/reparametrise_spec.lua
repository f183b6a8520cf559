-- weight_norm and spectral_norm. tests/ops/cases/modules.lua compares their values with PyTorch's.
local expect = require("support.expect")
local job = require("support.job")
local lk = require("lockstep")
local target = require("support.target")
local nn = lk.nn

local function utils_of(form)
  return form == "utils" and nn.utils or nn.utils.parametrizations
end

for _, form in ipairs({ "utils", "parametrizations" }) do
  local function normalised(kind, device)
    lk.manual_seed(2)
    return utils_of(form)[kind](nn.Linear(3, 4):to(device or target.type))
  end

  describe(("weight_norm and spectral_norm in %s #device"):format(form), function()
    it("start from the weight, and never give a stale one", function()
      lk.manual_seed(2)
      local weight, layer = nn.Linear(3, 4).weight, normalised("weight_norm")
      expect.close(weight, layer.weight)
      lk.no_grad(function() layer:parameters()[2]:fill_(2) end)
      expect.close({ 2, 2, 2, 2 }, layer.weight:norm(2, 2))
      expect.raises(function() layer.weight = weight end, "weight is computed from other parameters")
      expect.raises(function() nn.utils.spectral_norm(layer) end, "weight already has weight_norm")
      expect.raises(function() nn.utils.weight_norm(nn.ReLU()) end, "this ReLU has no parameter called 'weight'")
    end)

    it("bring the largest singular value to 1", function()
      local layer = nn.Linear(2, 3, { bias = false }):to(target.type)
      lk.no_grad(function() layer.weight:copy_(lk.tensor({ { 0, 4 }, { 1, 0 }, { 0, 3 } })) end)
      utils_of(form).spectral_norm(layer)
      for _ = 1, 8 do
        lk.autocast("bfloat16", layer, lk.ones(2):to(target.type))
      end
      expect.close({ { 0, 0.8 }, { 0.2, 0 }, { 0, 0.6 } }, layer:eval().weight)
    end)

    for _, kind in ipairs({ "weight_norm", "spectral_norm" }) do
      it("can be removed from a copy alone: " .. kind, function()
        local layer, x = normalised(kind):eval(), lk.randn(2, 3):to(target.type)
        local copy = nn.utils["remove_" .. kind](layer:clone())
        expect.close(layer(x), copy:train()(x))
        assert.same({ 2, 0, true }, { #copy:parameters(), #copy:buffers(), copy.weight.is_leaf })
        assert.equal(nn.Linear, getmetatable(copy))
        assert.is_nil(layer:state_dict().weight)
        expect.raises(function() nn.utils["remove_" .. kind](copy) end, "weight of this Linear has no " .. kind)
      end)

      it("give the same gradients and buffers in a checkpointed segment: " .. kind, function()
        local results = {}
        for i, call in ipairs({ function(layer, x) return layer(x) end, lk.autograd.checkpoint }) do
          local layer, x = normalised(kind), lk.randn(2, 3):to(target.type);
          (call(layer, x) * call(layer, x + 1)):sum():backward()
          results[i] = { layer:parameters()[2].grad:tolist(), layer:eval().weight:tolist() }
        end
        assert.same(results[1], results[2])
      end)
    end

    it("raise no false alarm when one rank runs forward more often", function()
      job.on_ranks(2, function(rank, _, device)
        lk.manual_seed(rank)
        local ddp = nn.DDP(utils_of(form).spectral_norm(nn.Linear(3, 4)):to(device))
        local opt = lk.optim.SGD(ddp:parameters(), { lr = 0.1 })
        for _ = 1, 4 do
          for _ = 1, rank do
            ddp:no_sync(function() ddp(lk.randn(2, 3):to(device)):sum():backward() end)
          end
          ddp(lk.randn(2, 3):to(device)):sum():backward()
          opt:step()
          opt:zero_grad()
        end
        local weights = lk.dist.all_gather(ddp.module:eval().weight:detach():unsqueeze(1))
        expect.equal(weights[1], weights[2])
      end)
    end)
  end)
end

describe("a normalised weight #device", function()
  it("of nn.utils.spectral_norm can be initialised until the first forward", function()
    local layer = nn.utils.spectral_norm(nn.Linear(2, 2, { bias = false })):to(target.type)
    nn.init.constant_(layer.weight, 3)
    layer.weight.data:add_(1)
    expect.equal({ { 4, 4 }, { 4, 4 } }, layer.weight_orig)
    expect.close({ 1, 1 }, layer(lk.ones(2):to(target.type)))
    expect.close({ { 0.5, 0.5 }, { 0.5, 0.5 } }, layer.weight)
  end)

  it("is still normalised by remove_spectral_norm before any forward", function()
    local function new() return nn.utils.spectral_norm(nn.Linear(3, 2)):to(target.type) end
    local trained, loaded, x = new(), new(), lk.ones(3):to(target.type)
    local expected = trained(x)
    loaded:load_state_dict(trained:state_dict())
    expect.close(expected, nn.utils.remove_spectral_norm(loaded)(x))
  end)

  it("of parametrizations.weight_norm loads the older names", function()
    local old = nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 2))):to(target.type)
    local new = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))):to(target.type)
    new:load_state_dict(old:state_dict())
    expect.equal(old[1].weight, new[1].weight)
  end)
end)
