-- A checkpointed function whose second run would compute other values than its first.
local expect = require("support.expect")
local lk = require("lockstep")
local target = require("support.target")

local F, checkpoint = lk.nn.functional, lk.autograd.checkpoint
local on_device = { device = target.type }

local function leaf()
  return lk.tensor({ { 0.1, 0.2 }, { 0.3, 0.4 } }, { device = target.type, requires_grad = true })
end

--- The gradient through fn(x, state), with state.k changed between forward and backward.
local function gradient(call, fn, later)
  lk.manual_seed(1)
  local x, state = leaf(), { k = 1 }
  local y = call(function(input) return fn(input, state) end, x)
  state.k = later
  y:sum():backward()
  return x.grad
end

local function directly(fn, ...)
  return fn(...)
end

describe("a checkpointed function #device", function()
  it("is named if a Lua number that it uses changes before backward, however the number gets in", function()
    for _, fn in ipairs({
      function(x, s) return (x * s.k):tanh() end,
      function(x, s) return x:add(x, { alpha = s.k }):tanh() end,
      function(x, s) return (x + lk.full({ 2 }, s.k, on_device)):tanh() end,
      function(x, s) return (x + lk.tensor({ { 0, s.k } }, on_device)):tanh() end,
      function(x, s) return (x + lk.ones({ 2 }, on_device):mul_(s.k)):tanh() end,
      function(x, s) return x:exp()[s.k]:square() end,
      function(x, s) return x:softmax(s.k):square() end,
      function(x, s) return F.dropout(x, s.k / 4) end,
      function(x, s)
        local shift = lk.zeros({ 2 }, on_device)
        shift[s.k] = 1
        return (x + shift):tanh()
      end,
      function(x, s) return checkpoint(function(h) return h * s.k end, x):tanh() end,
    }) do
      expect.raises(function() gradient(checkpoint, fn, 2) end, "a Lua number", "pass it as arguments")
      expect.close(gradient(directly, fn, 1), gradient(checkpoint, fn, 1.0))
    end
  end)

  it("is named with the line of the op, for a variable that a loop changes", function()
    local h, scale, line = leaf(), 1, debug.getinfo(1, "l").currentline + 3
    for _ = 1, 2 do
      scale = scale * 2
      h = checkpoint(function(x) return (x * scale):tanh() end, h)
    end
    expect.raises(function() h:sum():backward() end, "tanh at tests/autograd/recompute_spec.lua:" .. line)
  end)

  it("is named if it changes a number, replaces a tensor or draws in its first run only", function()
    for _, fn in ipairs({
      function(x, s)
        s.calls = (s.calls or 0) + 1
        return (x * s.calls):tanh()
      end,
      function(x, s)
        s.total = (s.total or lk.ones({ 2 }, on_device)) * 2
        return (x * s.total):tanh()
      end,
      function(x, s)
        s.noise = s.noise or lk.rand({ 2 }, on_device)
        return F.dropout(x + s.noise)
      end,
    }) do
      expect.raises(function() gradient(checkpoint, fn, 1) end, "gave other values")
    end
  end)

  it("is right if the number reaches nothing that backward needs, or only a cache that the first run filled", function()
    for _, fn in ipairs({
      function(x, s) return x:tanh() * s.k end,
      function(x, s)
        s.logged = (x:detach() * s.k):sum()
        return x:tanh()
      end,
      function(x, s)
        s.mask = s.mask or lk.full({ 2, 2 }, s.k, on_device):tril_()
        return (x * s.mask):tanh()
      end,
    }) do
      expect.close(gradient(directly, fn, 2), gradient(checkpoint, fn, 2))
    end
  end)
end)
