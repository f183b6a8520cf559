-- A backward may write over a gradient that nothing else can see. These are the ways to see one.
local expect = require("support.expect")
local lk = require("lockstep")
local target = require("support.target")

describe("a gradient that a later node could overwrite #device", function()
  local x, y, loss
  before_each(function()
    x = lk.tensor({ 1, 2 }, { device = target.type, requires_grad = true })
    y = x * 3
    loss = (y * 5):sum()
  end)

  it("is kept for autograd.grad", function()
    local grads = lk.autograd.grad(loss, { y, x })
    expect.equal({ 5, 5 }, grads[1])
    expect.equal({ 15, 15 }, grads[2])
  end)

  it("is kept for retain_grad, and for a hook that holds on to it", function()
    local held
    y:retain_grad()
    y:register_hook(function(grad)
      held = grad
    end)
    loss:backward()
    expect.equal({ 5, 5 }, held)
    expect.equal({ 5, 5 }, y.grad)
    expect.equal({ 15, 15 }, x.grad)
  end)

  it("is kept for a node's other input, and for another branch", function()
    local other = x * 2
    local product = (y * other + (x * 7)) * 5
    product:sum():backward()
    expect.equal({ 95, 155 }, x.grad)
  end)

  it("is kept for the script that gave it", function()
    local given = lk.ones({ 2 }, { device = target.type })
    y:backward({ gradient = given })
    expect.equal({ 1, 1 }, given)
  end)
end)

describe("a leaf's gradient that a backward reads while it adds to it #device", function()
  local SIZE = 300 -- more than one block of a product
  local function leaf_with_gradient(shape)
    local w = lk.ones(shape, { device = target.type, requires_grad = true })
    w:sum():backward()
    return w
  end

  local function backward_from(y, gradient)
    y:register_hook(function() return gradient end)
    y:sum():backward()
  end

  it("may be a factor of a product", function()
    local w = leaf_with_gradient({ SIZE, SIZE })
    w.grad:matmul(w):sum():backward()
    expect.equal(lk.full(w.shape, SIZE + 1), w.grad)
  end)

  it("may be what a hook gives a product or an embedding", function()
    local w = leaf_with_gradient({ SIZE, SIZE })
    backward_from(lk.ones_like(w):matmul(w), w.grad)
    expect.equal(lk.full(w.shape, SIZE + 1), w.grad)

    local rows = leaf_with_gradient({ 3, 1 })
    local ids = lk.tensor({ 1, 2, 0 }, { dtype = "int64", device = target.type })
    backward_from(lk.nn.functional.embedding(ids, rows), rows.grad)
    expect.equal({ { 2 }, { 2 }, { 2 } }, rows.grad)
  end)
end)
