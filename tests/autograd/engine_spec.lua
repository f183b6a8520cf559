local expect = require("support.expect")
local lk = require("lockstep")

local function leaf(values)
  return lk.tensor(values, { requires_grad = true })
end

describe("backward", function()
  it("sums over paths, and accumulates over calls", function()
    local x = leaf({ 1, 2 })
    local y = x * x;
    (y + y * x):sum():backward()
    expect.equal({ 5, 16 }, x.grad)
    x:sum():backward()
    expect.equal({ 6, 17 }, x.grad)
    assert.is_true(x.grad == x.grad)
    assert.same({ true, false, "mul" }, { x.is_leaf, y.is_leaf, y.grad_fn })
    assert.is_nil(y.grad)
  end)

  it("gives each leaf a gradient of its own", function()
    local a, b, seed = leaf({ 1, 2 }), leaf({ 3, 4 }), lk.tensor({ 5, 6 });
    (a + b):backward({ gradient = seed })
    a.grad:zero_()
    expect.equal({ { 5, 6 }, { 5, 6 } }, { b.grad:tolist(), seed:tolist() })
  end)

  it("adds a weight's several uses to its gradient", function()
    local w, x = leaf({ { 2 } }), lk.tensor({ { 3 } })
    for round = 1, 2 do
      x:matmul(w):matmul(w):matmul(w):sum():backward()
      expect.equal({ { 36 * round } }, w.grad)
    end
  end)

  it("frees saved tensors unless the graph is retained", function()
    local x = leaf(3)
    local y = x * x
    y:backward({ retain_graph = true })
    y:backward()
    expect.raises(function() y:backward() end, "already freed at mul", "retain_graph")
    expect.equal(12, x.grad)
  end)

  it("refuses a saved tensor that has changed, through any alias, before touching a gradient", function()
    for _, change in ipairs({
      function(t) t:add_(1) end,
      function(t) t[1] = 5 end,
      function(t) t:detach():reshape({ 1, 2 }):fill_(0) end,
      function(t) t:uniform_() end,
      function(t) lk.dist.all_reduce(t) end,
    }) do
      local x, other, factor = leaf({ 1, 2 }), leaf(1), lk.tensor({ 3, 4 })
      local loss = (x * factor):sum() + other
      change(factor)
      expect.raises(function() loss:backward() end, "mul saved for backward was modified in place", "[2]")
      assert.is_nil(other.grad)
    end
  end)

  it("notices an optimizer step between forward and backward", function()
    local w = leaf(2)
    local loss = w * w
    w.grad = lk.tensor(1)
    lk.optim.SGD({ w }):step()
    expect.raises(function() loss:backward() end, "modified in place")
  end)

  it("does not let grad skip a change that it cannot follow", function()
    local x, w = leaf(1), leaf(2)
    local h = lk.dist.all_reduce(x * 2, { op = "max" })
    expect.raises(function() lk.autograd.grad(h + x, x) end, "modified in place by all_reduce")
    expect.equal(2, lk.autograd.grad(h * w, w)[1])
  end)

  it("explains what it cannot start from", function()
    expect.raises(function() lk.ones({}):backward() end, "does not require a gradient")
    expect.raises(function() leaf({ 1, 2 }):backward() end, "[2]", "not a scalar")
    expect.raises(function() leaf({ 1, 2 }):backward({ gradient = lk.ones({ 3 }) }) end, "[3]", "[2]")
    expect.raises(function() leaf(1):add_(1) end, "leaf", "no_grad")
    expect.raises(function() (leaf(1) * 2).requires_grad = false end, "only on a leaf")
    expect.raises(function() leaf({ 1, 2 }).grad = lk.ones({ 3 }) end, "[3]", "[2]")
  end)

  it("runs and frees a graph of a million nodes", function()
    local x = leaf(0)
    local y = x
    for _ = 1, 1000000 do
      y = y + 1
    end
    y:backward()
    expect.equal(1, x.grad)
    y:free()
    collectgarbage()
  end)

  it("keeps the gradient of a result on request", function()
    local y = leaf(2) * 3
    y:retain_grad();
    (y * y):backward()
    expect.equal(12, y.grad)
    y = leaf(2) * 3
    y:retain_grad()
    y:mul_(5):backward()
    expect.equal(1, y.grad)
  end)

  it("gives a gradient no history, which would hold its own leaf", function()
    local w = leaf({ 1, 2 })
    w:sum():backward()
    w.grad:add_(w * 2)
    assert.same({ { 3, 5 }, false }, { w.grad:tolist(), w.grad.requires_grad })
  end)
end)

describe("autograd.grad", function()
  it("returns gradients of leaves and results, and accumulates nothing", function()
    local x, w = leaf(2), leaf(5)
    local h = x * x
    local grads = lk.autograd.grad(h * w, { x, h })
    assert.same({ 20, 5 }, { grads[1]:item(), grads[2]:item() })
    assert.same({}, { x.grad, w.grad })
  end)

  it("names an input that is not used", function()
    local x, unused = leaf(2), leaf(1)
    expect.raises(function() lk.autograd.grad(x * 2, { x, unused }) end, "input 2", "allow_unused")
    assert.is_nil(lk.autograd.grad(x * 2, { x, unused }, { allow_unused = true })[2])
  end)
end)

describe("a hook", function()
  it("sees the whole gradient once, and may replace it", function()
    local x, seen = leaf({ 1, 2 }), {}
    local y = x * 1
    y:register_hook(function(grad) seen[#seen + 1] = grad:tolist() end)
    y:register_hook(function(grad) return grad * 10 end);
    (y + y * 2):sum():backward()
    assert.same({ { 3, 3 } }, seen)
    expect.equal({ 30, 30 }, x.grad)
  end)

  it("may change its gradient in place without touching another branch's", function()
    local a, b = leaf({ 1 }), leaf({ 1 })
    a:register_hook(function(grad) grad:mul_(5) end);
    (a + b):sum():backward()
    assert.same({ 5, 1 }, { a.grad:item(), b.grad:item() })
  end)

  it("can be removed, even by itself", function()
    local x, calls, handle = leaf(1), 0, nil
    handle = x:register_hook(function()
      calls = calls + 1
      handle:remove()
    end)
    for _ = 1, 3 do
      x:backward()
    end
    assert.same({ 1, 3 }, { calls, x.grad:item() })
  end)

  it("lives while the graph does, however that came to reach it", function()
    local calls = 0
    local function hooked()
      local h = leaf({ 1 }) * 2
      h:register_hook(function() calls = calls + 1 end)
      return h
    end
    local function through_view()
      local base = lk.zeros({ 2 })
      local sibling = base[{ { 1, 1 } }]
      base:narrow(1, 1, 1):copy_(hooked())
      return sibling
    end
    local function through_index()
      local base = lk.zeros({ 2, 1 })
      base[2] = hooked()
      return base
    end
    local function registered_late()
      local h = leaf({ 1 }) * 2
      local y = h:exp()
      h:register_hook(function() calls = calls + 1 end)
      return y
    end
    local function on_a_changed_view()
      local base = leaf({ 1, 2 }) * 1
      local view = base[1]
      view:register_hook(function() calls = calls + 1 end)
      view:mul_(2)
      return base
    end
    local function freed_in_flight()
      local h = hooked()
      local work = lk.dist.all_gather(h, { async = true })
      h:free()
      return work:wait()
    end
    local losses = {
      on_a_changed_view(), freed_in_flight(),
      through_view(), through_index(), registered_late(), lk.cat({ hooked() }), hooked():chunk(1)[1],
      lk.dist.all_gather(hooked()), lk.zeros({ 1 }):add_(hooked()), (hooked():max(1)),
    }
    collectgarbage()
    collectgarbage()
    for i, loss in ipairs(losses) do
      loss:sum():backward()
      assert.equal(i, calls)
    end
  end)

  it("dies with a tensor that it captures", function()
    collectgarbage()
    local before = lk.memory_stats().live
    for _ = 1, 10 do
      local x = lk.ones({ 1000 }, { requires_grad = true })
      local h = x * 2
      local y = h:exp()
      x:register_hook(function(grad) return grad * x end)
      h:register_hook(function(grad) return grad * h * y end)
    end
    collectgarbage()
    assert.equal(before, lk.memory_stats().live)
  end)

  it("passes its error on unchanged, and leaves the engine usable", function()
    local x, failure = leaf(1), {}
    local y = x * 2
    y:register_hook(function() error(failure) end)
    assert.equal(failure, select(2, pcall(y.backward, y)))
    assert.is_true(lk.is_grad_enabled());
    (x * 3):backward()
    expect.equal(3, x.grad)
  end)

  it("cannot break the engine", function()
    local function with_hook(hook)
      local x = leaf({ 1, 2 })
      local y = x * x
      local loss = y:sum()
      y:register_hook(function(grad) return hook(grad, x, y, loss) end)
      loss:backward()
      return x
    end
    expect.raises(function() with_hook(function() return lk.ones({ 3 }) end) end, "hook returned shape [3]")
    expect.raises(function() with_hook(function() return 5 end) end, "must return a tensor")
    expect.raises(coroutine.wrap(function() with_hook(coroutine.yield) end), "yield")
    expect.raises(function() with_hook(function(_, x) x:detach():zero_() end) end, "modified in place")
    expect.raises(function() with_hook(function(_, _, _, loss) loss:backward() end) end, "overflow")
    expect.equal({ 2, 4 }, with_hook(function(grad, _, y, loss)
      grad:free()
      y:free()
      loss:free()
      collectgarbage()
    end).grad)
    expect.equal({ 5, 7 }, with_hook(function(_, x)
      lk.enable_grad(function() (x * 3):sum():backward() end)
    end).grad)
  end)
end)
