-- Values and gradients against PyTorch's are in tests/ops/cases/transformer.lua.
local expect = require("support.expect")
local job = require("support.job")
local lk = require("lockstep")
local target = require("support.target")
local nn, F = lk.nn, lk.nn.functional

local function names(module)
  local found = {}
  for name, weight in module:named_parameters() do
    found[#found + 1] = name .. " " .. table.concat(weight.shape, "x")
  end
  return found
end

describe("Embedding", function()
  it("starts standard normal, but for the padding row", function()
    lk.manual_seed(1)
    local layer = nn.Embedding(100, 50, -2)
    assert.equal("Embedding(100, 50, padding_idx = 98)", tostring(layer))
    expect.close(1, (layer.weight ^ 2):mean(), 0.06)
    expect.equal({ 98 }, { layer.weight:abs():sum(2):argmin():item() })
    expect.equal(0, layer(lk.tensor({ 98 }, { dtype = "int64" })):abs():sum())
  end)

  it("refuses bad ids and settings", function()
    expect.raises(function() nn.Embedding(3, 2)(lk.ones({ 2 })) end, "integer ids such as int64, got float32")
    expect.raises(function() nn.Embedding(3, 2)(lk.arange(0, 4)) end, "index 3 is out of range", "count from 0")
    expect.raises(function() nn.Embedding(3, 2, 3) end, "padding_idx is 3, but there are 3 embeddings")
    expect.raises(function() nn.Embedding(3, 2, { sparse = true }) end, "sparse gradients are not offered")
    expect.raises(function() nn.Embedding(3) end, "embedding_dim must be")
  end)

  it("adds to the weight's gradient without a second table", function()
    local layer, ids = nn.Embedding(4096, 64), lk.tensor({ 5, 5, 7 }, { dtype = "int64" })
    layer(ids):sum():backward()
    collectgarbage()
    finally(function() lk.set_memory_limit(math.maxinteger) end)
    lk.set_memory_limit(lk.memory_stats().live + 4096 * 64)
    layer(ids):sum():backward()
    expect.equal({ 4, 0, 2 }, layer.weight.grad[{ { 6, 8 }, 1 }])
  end)

  it("gives one process's gradient under DDP, tied or not, over accumulated batches #device", function()
    job.on_ranks(2, function(rank, _, device)
      for _, tied in ipairs({ false, true }) do
        local function build()
          lk.manual_seed(1)
          local model = nn.Sequential(nn.Embedding(7, 3, 0), nn.LayerNorm(3), nn.Linear(3, 7))
          model[3].weight = tied and model[1].weight or model[3].weight
          return model:to(device)
        end
        local alone, ddp = build(), nn.DDP(build())
        for _ = 1, 2 do
          local ids, labels = lk.randint(0, 7, { 4, 5 }):to(device), lk.randint(0, 7, { 4, 5 }):to(device)
          F.cross_entropy(alone(ids:flatten()), labels:flatten()):backward()
          ddp:no_sync(function() (F.cross_entropy(ddp(ids[rank + 1]), labels[rank + 1]) / 2):backward() end);
          (F.cross_entropy(ddp(ids[rank + 3]), labels[rank + 3]) / 2):backward()
          expect.close(alone[1].weight.grad, ddp.module[1].weight.grad, 1e-5)
          alone:zero_grad()
          ddp:zero_grad()
        end
      end
    end)
  end)
end)

describe("LayerNorm and RMSNorm", function()
  it("have PyTorch's parameters", function()
    assert.same({ "weight 2x3", "bias 2x3" }, names(nn.LayerNorm({ 2, 3 })))
    assert.same({ "weight 4" }, names(nn.LayerNorm(4, { bias = false })))
    assert.same({ "weight 4" }, names(nn.RMSNorm(4)))
    assert.same({}, names(nn.LayerNorm(4, 1e-3, false)))
    assert.same({ "weight 4" }, names(nn.LayerNorm({ normalized_shape = 4, bias = false })))
    assert.same({ "weight 2x3" }, names(nn.RMSNorm({ normalized_shape = { 2, 3 } })))
    expect.close({ -1, 1 }, nn.LayerNorm(2, { eps = 0 })(lk.tensor({ 3, 7 })))
    assert.equal("RMSNorm({ 4 }, elementwise_affine = false)", tostring(nn.RMSNorm(4, { elementwise_affine = false })))
  end)

  it("refuse a shape that does not fit", function()
    expect.raises(function() nn.LayerNorm(4)(lk.ones({ 4, 3 })) end, "[4, 3]", "does not end with", "[4]")
    expect.raises(function() nn.RMSNorm({ normalized_shape = {} }) end, "at least one size")
    expect.raises(function() nn.LayerNorm({ eps = 1 }) end, "normalized_shape must be")
  end)
end)

describe("scaled_dot_product_attention", function()
  local function plainly(q, k, v, visible, dropout)
    local scores = q:matmul(k:transpose(-2, -1)) / math.sqrt(q:size(-1))
    return F.dropout(lk.where(visible, scores, -math.huge):softmax(-1), dropout):matmul(v)
  end

  it("is its formula over several blocks, with a mask, causality and dropout together #device", function()
    local function random(shape)
      return lk.randn(shape, { dtype = "float64", device = target.type, requires_grad = true })
    end
    local function observe(attend, inputs)
      lk.manual_seed(2)
      local y = attend(table.unpack(inputs))
      return { y:tolist(), lk.rand({ 1 }):tolist(), table.unpack(lk.autograd.grad(y:sin():sum(), inputs)) }
    end
    local sizes = target.type == "cpu" and { { 130, 130 }, { 65, 301 }, { 300, 263 } } or { { 9, 13 } }
    for _, size in ipairs(sizes) do
      lk.manual_seed(1)
      local inputs = { random({ 2, size[1], 3 }), random({ 2, size[2], 3 }), random({ size[2], 2 }) }
      local mask = random({ 2, 1, size[2] }):gt(-0.5)
      mask[{ {}, 1, 1 }] = true
      local earlier = lk.arange(0, size[2]):le(lk.arange(0, size[1]):unsqueeze(2)):to(target.type)
      for _, causal in ipairs({ false, true }) do
        local expected = observe(function(q, k, v)
          return plainly(q, k, v, causal and mask:logical_and(earlier) or mask, 0.3)
        end, inputs)
        local actual = observe(function(q, k, v)
          return F.scaled_dot_product_attention(q, k, v, mask, 0.3, causal)
        end, inputs)
        for i = 1, #expected do
          expect.close(expected[i], actual[i], 1e-10)
        end
      end
    end
  end)

  it("does not hide a NaN as a masked row #device", function()
    local x = lk.ones({ 2, 2 }, { device = target.type })
    expect.equal({ 0 / 0, 0 / 0 }, F.scaled_dot_product_attention(x * (0 / 0), x, x, x:gt(0))[1])
  end)

  it("needs memory linear in the length on the CPU, in forward and backward", function()
    local threads = lk.get_num_threads()
    finally(function()
      lk.set_memory_limit(math.maxinteger)
      lk.set_num_threads(threads)
    end)
    lk.set_num_threads(1)
    for _, length in ipairs({ 512, 4096 }) do
      local x, mask = lk.randn({ length, 8 }, { requires_grad = true }), lk.ones({ length }, { dtype = "bool" })
      collectgarbage()
      lk.set_memory_limit(lk.memory_stats().live + 1024 * length) -- all the weights would be 4 × length²
      F.scaled_dot_product_attention(x, x, x, mask, 0.1, true):sum():backward()
      assert.same({ length, 8 }, x.grad.shape)
      expect.raises(function() plainly(x, x, x, mask, 0) end, "memory")
      lk.set_memory_limit(math.maxinteger)
    end
  end)

  it("gives the same bits with any number of threads", function()
    local threads, x = lk.get_num_threads(), lk.randn({ 5, 100, 8 }, { requires_grad = true })
    finally(function() lk.set_num_threads(threads) end)
    local function gradient(count)
      lk.set_num_threads(count)
      lk.manual_seed(1)
      return lk.autograd.grad(F.scaled_dot_product_attention(x, x, x, nil, 0.2, true):sin():sum(), x)[1]
    end
    assert.is_true(lk.equal(gradient(1), gradient(3)))
  end)

  it("names the shapes that do not fit", function()
    local x = lk.ones({ 3, 2 })
    expect.raises(function() F.scaled_dot_product_attention(x, x:t(), x) end, "[3, 2], [2, 3] and [3, 2]", "last size")
    expect.raises(function() F.scaled_dot_product_attention(x, x, x, x) end, "attn_mask has shape [3, 2]", "[3, 3]")
    expect.raises(function() F.scaled_dot_product_attention(x, x, x, { causal = true }) end, "is_causal")
  end)
end)
