-- What create_graph does beside the ops themselves, which tests/ops/second_derivative_spec.lua checks.
local expect = require("support.expect")
local lk = require("lockstep")
local target = require("support.target")
local nn, F = lk.nn, lk.nn.functional

local function leaf(values, dtype)
  return lk.tensor(values, { dtype = dtype or "float64", device = target.type }):requires_grad_()
end

--- The gradient of the sum of y, with a graph.
local function slope(y, x)
  return lk.autograd.grad(y:sum(), x, { create_graph = true })[1]
end

local function collect()
  collectgarbage()
  collectgarbage()
  return lk.memory_stats(target.type).live
end

local function critic()
  lk.manual_seed(3)
  return nn.Sequential(nn.Linear(3, 5), nn.LayerNorm(5), nn.GELU(), nn.Dropout(0.2), nn.Linear(5, 1)):to(target.type)
end

local function rows()
  return (lk.arange(12, { dtype = "float32", device = target.type }):reshape({ 4, 3 }) * 1.7):sin()
end

--- Runs backward on a gradient penalty, and returns the parameters' gradients as one vector.
local function penalty_gradients(model, forward)
  local x, parts = rows():requires_grad_(), {}
  lk.manual_seed(4)
  local score = forward(x)
  local loss = (slope(score, x):norm(2, 2) - 1):square():mean() + score:mean()
  collect()
  model:zero_grad()
  loss:backward()
  for i, parameter in ipairs(model:parameters()) do
    parts[i] = parameter.grad:flatten()
  end
  return lk.cat(parts)
end

describe("create_graph #device", function()
  it("gives derivatives of any order", function()
    local x = leaf({ 2, 0, -1 })
    local y = x ^ 4
    for _, expected in ipairs({ { 32, 0, -4 }, { 48, 0, 12 }, { 48, 0, -24 }, { 24, 24, 24 }, { 0, 0, 0 } }) do
      y = slope(y, x)
      expect.close(expected, y)
    end
    assert.is_nil(x.grad)
  end)

  it("differentiates by grad_outputs, inside no_grad too", function()
    local x, v = leaf({ 1, 2 }), leaf({ 3, 4 })
    local y = x * x
    local g = lk.no_grad(lk.autograd.grad, y, x, { grad_outputs = v, create_graph = true })[1]
    g:sum():backward()
    expect.equal({ 2, 4 }, v.grad)
    expect.equal({ 6, 8 }, x.grad)
  end)

  it("retains the graph unless told not to", function()
    local x = leaf({ 1 })
    local g = lk.autograd.grad(x:exp(), x, { create_graph = true, retain_graph = false })[1]
    expect.raises(function() g:backward() end, "already freed at exp")
  end)

  it("keeps infinite slopes out of the side that is not chosen", function()
    for _, f in ipairs({ F.silu, F.softplus, function(x) return F.gelu(x, { approximate = "tanh" }) end }) do
      local x = leaf({ -200, 200 }, "float32")
      expect.close({ 0, 0 }, slope(slope(f(x), x), x))
    end
  end)

  it("is right at zeros", function()
    local x = leaf({ 0, 0, 3, 2 })
    expect.equal({ 6, 6, 0, 0 }, slope(slope(x:prod(), x), x))
    local logits, labels = leaf({ 0 }), leaf({ 0.25 })
    local loss = F.binary_cross_entropy_with_logits(logits, labels, { pos_weight = leaf({ 3 }):detach() })
    expect.close({ -2 }, slope(slope(loss, labels), logits))
    local zero, scale = leaf({ 0, 0 }), leaf(2)
    expect.equal(0, slope(slope(zero:norm() * scale, zero), scale))
  end)

  it("gives zeros where cross_entropy ignores every row", function()
    local logits = leaf({ { 1, -math.huge }, { 0 / 0, 2 } })
    local loss = F.cross_entropy(logits, lk.tensor({ -100, -100 }, { dtype = "int64", device = target.type }))
    expect.equal({ { 0, 0 }, { 0, 0 } }, slope(slope(loss, logits), logits))
  end)

  it("gives zeros, and not nothing, to what only decides a branch", function()
    local x, bias = leaf({ 1, -2 }), leaf({ 0.5, 0.5 })
    slope(F.leaky_relu(x + bias), x):sum():backward()
    expect.equal({ 0, 0 }, bias.grad)
  end)

  it("notices a change in place to what the new graph saved", function()
    local x, w = leaf({ 1, 2 }), leaf({ 3, 4 })
    local g = slope((x * w):square(), x)
    lk.no_grad(w.add_, w, 1)
    expect.raises(function() g:sum():backward() end, "modified in place")
  end)

  it("returns gradients that may be changed in place", function()
    local x, y = leaf({ 1, 2 }), leaf({ 3, 4 })
    local grads = lk.autograd.grad((x + y):square():sum(), { x, y }, { create_graph = true })
    grads[1]:mul_(10)
    expect.equal({ 8, 12 }, grads[2])
    expect.equal({ 22, 22 }, slope(grads[1] + grads[2], x))
  end)

  it("records what a hook does, and calls it again in the second backward", function()
    local x, calls = leaf({ 1, 2 }), 0
    local function cube()
      local y = x * x
      y:register_hook(function(grad)
        calls = calls + 1
        grad:mul_(x)
      end)
      return y * y
    end
    local g = slope(cube(), x) -- 2 y * x * 2 x
    expect.equal({ 4, 64 }, g)
    collect()
    g:sum():backward()
    expect.equal({ 8 + 8, 64 + 128 }, x.grad)
    assert.equal(2, calls)
  end)

  it("goes through a checkpointed function, and runs inside one", function()
    local model = critic()
    local expected = penalty_gradients(model, model)
    expect.close(expected, penalty_gradients(model, function(x) return lk.autograd.checkpoint(model, x) end))
    local x = leaf({ 1, 2 })
    lk.autograd.checkpoint(function(z) return slope(z:sin(), z) end, x):sum():backward()
    expect.close(-x:sin(), x.grad)
  end)

  it("works under autocast", function()
    local model = critic()
    local expected = penalty_gradients(model, model)
    local inside = lk.autocast("bfloat16", penalty_gradients, model, model)
    expect.equal(inside, penalty_gradients(model, function(x) return lk.autocast("bfloat16", model, x) end))
    assert.is_true(((inside - expected):norm() / expected:norm()):item() < 0.1)
  end)

  it("is replayed by a captured step", function()
    local function train(wrap)
      local model = critic()
      local optimizer = lk.optim.SGD(model:parameters(), { lr = 0.1 })
      local step = wrap(function(batch)
        local x = batch:clone():requires_grad_()
        optimizer:zero_grad()
        local loss = slope(model(x) ^ 3, x):square():mean()
        loss:backward()
        optimizer:step()
      end)
      for i = 1, 6 do
        step(rows() * i)
      end
      return model:parameters()[1]
    end
    expect.close(train(function(step) return step end), train(lk.capture))
  end)
end)

describe("create_graph", function()
  it("refuses by name an op that has no second derivative, before any gradient changes", function()
    local Opaque = lk.autograd.Function({
      name = "Opaque", forward = function(_, x) return x * 1 end, backward = function(_, grad) return grad end,
    })
    local x = lk.ones({ 2 }):requires_grad_()
    local w = lk.tensor(1):requires_grad_()
    local loss = Opaque(x):sum() + w * w
    expect.raises(function() loss:backward({ create_graph = true }) end, "Opaque has no second")
    assert.is_nil(w.grad)
    expect.equal(2, slope(loss, w))
  end)
end)

describe("backward with create_graph #device", function()
  it("gives each grad a history, and accumulates", function()
    local x = leaf({ 1, 2 })
    local y = x * x
    y:retain_grad()
    local loss = (y * y):sum()
    loss:backward({ create_graph = true })
    local earlier = x.grad
    x:pow(3):sum():backward({ create_graph = true })
    expect.equal({ 4, 32 }, earlier)
    expect.equal({ 7, 44 }, x.grad)
    expect.equal({ 18, 60 }, slope(x.grad, x))
    expect.equal({ 4, 8 }, slope(y.grad, x))
    x.grad:mul_(2)
    expect.equal({ 36, 120 }, slope(x.grad, x))
    x.grad = nil
    loss:backward()
    assert.is_false(x.grad.requires_grad)
  end)

  it("keeps callbacks for as long as a grad leads to them", function()
    local x, seen = leaf({ 1, 2 }), setmetatable({}, { __mode = "k" })
    local function step()
      local y, calls = x:exp(), { count = 0 }
      seen[calls] = true
      y:register_hook(function() calls.count = calls.count + 1 end)
      y:sum():backward({ create_graph = true })
    end
    step()
    step()
    collect()
    x.grad:sum():backward()
    local counts = {}
    for calls in pairs(seen) do
      counts[#counts + 1] = calls.count
    end
    assert.same({ 2, 2 }, counts)
    x.grad = nil
    collect()
    step()
    collect()
    assert.is_nil(next(seen, (next(seen))))
  end)

  it("leaks nothing, though a gradient's graph leads back to its tensor", function()
    local before = collect()
    for _ = 1, 3 do
      local x = leaf({ 1, 2 })
      local y = x:exp() * leaf({ 3, 4 })
      y:retain_grad()
      x:register_hook(function(grad) return grad * x end)
      y:square():sum():backward({ create_graph = true, gradient = leaf(1) })
      x.grad = nil
      y:add_(1)
      y:square():sum():backward({ create_graph = true })
      slope(x.grad, x)
    end
    assert.equal(before, collect())
  end)
end)

describe("a custom function under create_graph #device", function()
  local function scaled_exp(differentiable, saves)
    return lk.autograd.Function({
      name = "ScaledExp",
      differentiable_backward = differentiable,
      forward = function(ctx, a, b)
        local y = a * b:exp()
        ctx:save_for_backward(saves and saves(b) or b, y)
        return y
      end,
      backward = function(ctx, grad)
        local b, y = ctx:saved_tensors()
        return grad * b:exp(), grad * y
      end,
    })
  end

  it("is refused by name unless it says that its backward is differentiable", function()
    local a = leaf({ 1 })
    expect.raises(function() slope(scaled_exp()(a, a), a) end, "function ScaledExp has no second",
      "differentiable_backward")
  end)

  it("gets its saved arguments and results with their history", function()
    local f = scaled_exp(true)
    assert.is_true(lk.autograd.gradcheck(function(a, b)
      local grads = lk.autograd.grad(f(a, b):square():sum(), { a, b }, { create_graph = true })
      collectgarbage()
      return grads
    end, { leaf({ 0.5, -1 }), leaf({ 0.3, 0.2 }) }))
  end)

  it("is refused if it saved anything else", function()
    local a = leaf({ 1 })
    expect.raises(function() slope(scaled_exp(true, lk.clone)(a, a), a) end, "tensor 1 that function ScaledExp saved")
  end)
end)
