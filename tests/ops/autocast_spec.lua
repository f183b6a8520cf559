local expect = require("support.expect")
local lk = require("lockstep")
local target = require("support.target")
local nn, F = lk.nn, lk.nn.functional

local function random(shape, dtype)
  return lk.randn(shape, { dtype = dtype, device = target.type, requires_grad = true })
end

local function product_dtype()
  return lk.ones({ 1, 1 }):matmul(lk.ones({ 1 })).dtype
end

describe("autocast #device", function()
  it("computes products in bfloat16, and losses, softmax and norms in float32", function()
    local x, narrow, wide = random({ 2, 2 }), random({ 2, 2 }, "bfloat16"), random({ 2, 2 }, "float64")
    local ids = lk.arange(0, 2):to(target.type)
    local _ <close> = lk.autocast("bfloat16")
    for dtype, results in pairs({
      bfloat16 = {
        F.linear(narrow, x, x[1]), x:matmul(x), F.scaled_dot_product_attention(x, narrow, x, x), F.gelu(narrow),
        narrow + narrow, narrow:mean(), narrow:clone():exp_(),
      },
      float32 = {
        F.cross_entropy(narrow, ids), F.mse_loss(narrow, narrow), narrow:softmax(1), narrow:log_softmax(1),
        F.layer_norm(narrow, { 2 }, x[1]), F.rms_norm(narrow, { 2 }), narrow:sum(), narrow ^ 2, narrow:exp(),
        narrow + x, F.embedding(ids, x), lk.cat({ narrow, x }),
      },
      float64 = { wide:matmul(wide), wide:softmax(1) },
      int64 = { ids:sum(), ids ^ 2 },
    }) do
      for i, result in ipairs(results) do
        assert.equal(dtype, result.dtype, ("%s result %d"):format(dtype, i))
      end
    end
  end)

  it("gives what converting by hand gives, with float32 gradients", function()
    local x, weight, bias = random({ 3, 4 }), random({ 5, 4 }), random({ 5 })
    local labels, inputs = lk.arange(0, 3):to(target.type), { x, weight, bias }
    local by_hand = F.linear(x:to("bfloat16"), weight:to("bfloat16"), bias:to("bfloat16")):to("float32")
    local expected = lk.autograd.grad(F.cross_entropy(by_hand, labels), inputs)
    lk.autocast("bfloat16", function() F.cross_entropy(F.linear(x, weight, bias), labels):backward() end)
    for i, leaf in ipairs(inputs) do
      assert.equal("float32", leaf.grad.dtype)
      expect.equal(expected[i], leaf.grad)
    end
  end)

  it("runs the recurrent and batch-norm layers close to float32", function()
    lk.manual_seed(1)
    local x = random({ 4, 3, 2 })
    for _, model in ipairs({ nn.LSTM(2, 3), nn.GRU(2, 3), nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(3)) }) do
      expect.close(model:to(target.type)(x), (lk.autocast("bfloat16", model, x)), 0.05)
    end
  end)
end)

describe("the scope of autocast", function()
  it("can be switched off inside, ends on an error, and belongs to its coroutine", function()
    assert.same({ "bfloat16", true, "float32", false, "float32", "bfloat16" }, lk.autocast("bfloat16", function()
      return {
        product_dtype(), lk.is_autocast_enabled(), lk.autocast(false, product_dtype),
        lk.autocast(false, lk.is_autocast_enabled), coroutine.wrap(product_dtype)(), product_dtype(),
      }
    end))
    assert.is_false(pcall(lk.autocast, "bfloat16", error))
    assert.equal("float32", product_dtype())
  end)

  it("refuses other dtypes", function()
    expect.raises(function() lk.autocast("float16", print) end, "autocast", "float16 is not offered", "bfloat16")
    expect.raises(function() lk.autocast(print) end, 'must be "bfloat16", or false')
  end)

  it("does not reach a backward, or its hooks", function()
    local x, seen = lk.randn({ 3, 3 }, { requires_grad = true }), nil
    local expected = lk.autograd.grad(x:matmul(x):sin():sum(), x)[1]
    local loss = x:matmul(x):sin():sum()
    x:register_hook(function() seen = product_dtype() end)
    lk.autocast("bfloat16", loss.backward, loss)
    expect.equal(expected, x.grad)
    assert.equal("float32", seen)
  end)

  it("reaches a custom function's forward, but not its backward", function()
    local seen = {}
    local function note(_, x)
      seen[#seen + 1] = product_dtype()
      return x * 1
    end
    local Noting = lk.autograd.Function({ forward = note, backward = note })
    lk.autocast("bfloat16", function() Noting(lk.ones({}, { requires_grad = true })):backward() end)
    assert.same({ "bfloat16", "float32" }, seen)
  end)

  it("is the forward's, on or off, when a checkpoint runs its function again", function()
    local x = lk.randn({ 3, 3 }, { requires_grad = true })
    local function loss_of(input)
      return input:matmul(input):sin():sum()
    end
    for _, forward in ipairs({ "bfloat16", false }) do
      local expected = lk.autograd.grad(lk.autocast(forward, loss_of, x), x)[1]
      local loss = lk.autocast(forward, lk.autograd.checkpoint, loss_of, x)
      expect.equal(expected, lk.autocast(not forward and "bfloat16", lk.autograd.grad, loss, x)[1])
    end
  end)
end)
