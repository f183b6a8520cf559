-- The small things that a ported script reaches for: shapes, aliases, limits and short call forms.
local expect = require("support.expect")
local job = require("support.job")
local json = require("lockstep.json")
local lk = require("lockstep")
local target = require("support.target")

describe("a shape", function()
  local x = lk.zeros(2, 3)

  it("prints its sizes", function()
    assert.equal("[2, 3]\t[]\tis [2, 3]\n", job.run(1, [[
      local x = require("lockstep").zeros(2, 3)
      print(x.shape, x:sum():size(), "is " .. x.shape)
    ]]).stdout:gsub("^%[0%] ", "") .. "")
  end)

  it("is compared by its sizes", function()
    assert.is_true(x.shape == lk.ones(2, 3).shape and x.shape == { 2, 3 } and { 2, 3 } == x:size())
    for _, other in ipairs({ x.T.shape, { 2 }, { 2, 3, 1 }, { 2, 3, name = "x" }, lk.nn.ReLU() }) do
      assert.is_true(x.shape ~= other)
    end
  end)

  it("is still plain data", function()
    assert.equal(json.encode({ 2, 3 }), json.encode(x.shape))
    assert.same({ { 2, 3 } }, lk.dist.all_gather_object(x.shape))
    assert.same({ 2, 3 }, lk.nn.LayerNorm(x.shape)(x).shape)
    local Shaped = lk.optim.Optimizer:extend("Shaped", { lr = 1, shape = { 1 } })
    function Shaped.update() end

    assert.same({ 2, 3 }, Shaped({ lk.nn.Parameter(x) }, { shape = x.shape }).param_groups[1].shape)
    local shape = x.shape
    job.on_ranks(1, function()
      assert.equal("[2, 3]", tostring(shape))
    end)
  end)
end)

describe("a shape as a captured function's argument #device", function()
  it("is known by its sizes", function()
    local step, runs = require("backends.capture").counted(function(x, shape)
      return x:view(shape) * 2
    end)
    for _ = 1, 4 do
      expect.equal({ { 2, 2 } }, step(lk.ones(2, { device = target.type }), lk.zeros(1, 2).shape))
    end
    assert.equal(target.type == "cpu" and 4 or 2, runs())
  end)
end)

describe("an alias", function()
  it("is the function, the method and the in-place method that it stands for", function()
    local x = lk.tensor({ -2, 3 })
    for alias, name in pairs((require("lockstep.aliases"))) do
      assert(lk[name] or x[name], alias .. " stands for nothing")
      assert.same({ lk[name], x[name], x[name .. "_"] }, { lk[alias], x[alias], x[alias .. "_"] })
    end
    expect.equal({ -1, 1, 2, 2 }, lk.concat({ x:clip(-1, 1), x:clone():absolute_():clip_(0, 2) }))
  end)
end)

describe("finfo and iinfo", function()
  it("give the values at which each dtype rounds and overflows", function()
    for _, dtype in ipairs({ "float16", "bfloat16", "float32", "float64" }) do
      local info = lk.finfo(dtype)
      local values = { info.min, info.max, 1 + info.eps, info.tiny * info.eps }
      assert.same(values, lk.tensor(values, { dtype = dtype }):tolist())
      local beyond = { info.max * (1 + info.eps), 1 + info.eps / 2, info.tiny * info.eps / 2 }
      assert.same({ math.huge, 1, 0 }, lk.tensor(beyond, { dtype = dtype }):tolist())
      assert.equal(info.max, lk.full({}, math.huge, { dtype = dtype }):nan_to_num():item())
      assert.equal(8 * lk.zeros(1, { dtype = dtype }):element_size(), info.bits)
    end
    assert.same({ 1e-6, 1e-15, 0.01 }, { lk.finfo().resolution, lk.finfo(lk.double).resolution,
      lk.finfo(lk.bfloat16).resolution })
    for _, dtype in ipairs({ "uint8", "int32", "int64" }) do
      local info = lk.iinfo(dtype)
      assert.equal(info.min, (lk.full({ 1 }, info.max, { dtype = dtype }) + 1):item())
    end
    expect.raises(function() lk.finfo("int64") end, "finfo", "float32")
  end)
end)

describe("a short call form", function()
  local x = lk.arange(0.0, 6):view(1, 2, 3)

  it("leaves out randint's lower bound", function()
    lk.manual_seed(1)
    local expected = lk.randint(0, 9, { 2, 3 })
    for _, arguments in ipairs({ { 9, { 2, 3 } }, { 9, { shape = { 2, 3 } } }, { 9, { 2, 3 }, { dtype = "int64" } },
      { 0, 9, 2, 3 }, { 0, { high = 9, shape = { 2, 3 } } } }) do
      lk.manual_seed(1)
      expect.equal(expected, lk.randint(table.unpack(arguments)))
    end
    expect.raises(function() lk.randint(2, 5) end, "shape", "missing")
  end)

  it("indexes with an ellipsis or a new dimension alone", function()
    assert.same({ 1, 1, 2, 3 }, x[lk.newaxis].shape)
    local y = x:clone()
    y["..."] = 1
    assert.equal(6, y["..."]:sum():item())
  end)

  it("transposes each matrix with mT", function()
    expect.equal({ { { 0, 3 }, { 1, 4 }, { 2, 5 } } }, x.mT)
    expect.raises(function() return x:flatten().mT end, "mT", "matrix")
  end)

  it("keeps the hooks behind a transpose alive", function()
    for _, field in ipairs({ "T", "mT" }) do
      local leaf = lk.ones({ 1, 1 }, { requires_grad = true })
      local function transposed()
        local hidden = leaf * 1
        hidden:register_hook(function(grad) return grad * 5 end)
        return hidden[field]
      end
      local y = transposed()
      collectgarbage()
      y:sum():backward()
      assert.equal(5, leaf.grad:item())
    end
  end)

  it("as_tensor copies only if it must", function()
    assert.equal(x, lk.as_tensor(x, { dtype = "float32" }))
    assert.equal("int64", lk.as_tensor(x, { dtype = lk.long }).dtype)
    expect.equal({ 1, 2 }, lk.as_tensor({ 1, 2 }))
  end)

  it("is refused by name where it is wrong", function()
    local ids = lk.arange(2)
    for statement, words in pairs({
      [function() return x[{ "...", 1, "..." }] end] = 'only one "..."',
      [function() return x[{ ":", 1 }] end] = "{} takes a whole dimension",
      [function() return x[{ nil, 1 }] end] = "lk.newaxis adds one",
      [function() return x[{ 1, ids, lk.arange(3) }] end] = "[3], which does not broadcast with the [2]",
      [function() return x[{ 1, ids, ids + 2 }] end] = "index 3 is out of range for a dimension of size 3",
      [function() return lk.where(x:gt(0), x) end] = "b is nil",
      [function() return lk.einsum("ij,jk", x[1], x[1]) end] = "subscript j has size 2 in tensor 2",
      [function() return lk.einsum("ij,jk,k", x[1], nil, ids) end] = "got nil",
      [function() return x:bernoulli() end] = "each probability must be from 0 to 1, got 5",
      [function() return lk.normal(0, 1) end] = "give a size",
      [function() return lk.cat(x, x) end] = "expected a list of tensors",
    }) do
      expect.raises(statement, "porting_spec.lua:", words)
    end
  end)
end)

describe("under autocast #device", function()
  it("einsum and the other products run in bfloat16", function()
    local a = lk.ones({ 2, 2 }, { device = target.type })
    local _ <close> = lk.autocast("bfloat16")
    for _, y in ipairs({ lk.einsum("ij,jk", a, a:bfloat16()), a:mm(a), a:addmm(a, a), a[1]:dot(a[1]) }) do
      assert.equal("bfloat16", y.dtype)
    end
    assert.equal("float32", a:bfloat16():cumprod(1).dtype)
  end)
end)

describe("under lk.capture #device", function()
  it("the ops whose sizes do not depend on values are replayed, with their gradients", function()
    local capture = require("backends.capture")
    local runs = capture.compare(function(wrap)
      local weight, results = lk.ones({ 3 }, { device = target.type, requires_grad = true }), {}
      local step = wrap(function(batch, labels)
        local x, rows = batch * weight, lk.arange(4, { device = batch.device })
        local counts = lk.stack({ labels[1] + 1, 2 - labels[1] })
        local parts = {
          lk.einsum("ij,kj", x, x):diagonal(), x[{ rows, labels }], x:roll(1, 2):unfold(1, 2, 1), x:cumprod(2):diff(),
          x:index_copy(1, rows:flip(1), x):index_fill(2, labels, 0), x:median(), x:quantile(0.3, 1), x:cdist(x),
          x:bucketize(lk.linspace(-1, 1, 5, { device = x.device })), rows:isin(labels), x:histc(3, -1, 1),
          x[{ { 1, 2 } }]:repeat_interleave(counts, 1, { output_size = 3 }), x:take_along_dim(labels:view(4, 1), 2),
        }
        for i, part in ipairs(parts) do
          parts[i] = part:flatten():float()
        end
        local y = lk.cat(parts)
        return y:detach(), lk.autograd.grad(y[{ { 1, 8 } }]:sum(), { weight })[1]
      end)
      for i = 1, 4 do
        results[i] = { step(capture.batch(i, target.type)) }
      end
      return results
    end)
    assert.equal(target.type == "cpu" and 4 or 2, runs)
  end)
end)
