local expect = require("support.expect")
local job = require("support.job")
local lk = require("lockstep")

describe("lk.tensor", function()
  it("takes numbers, booleans and nested tables", function()
    local x = lk.tensor({ { 1, 2, 3 }, { 4, 5, 6 } })
    assert.same({ { 2, 3 }, "float32", "cpu" }, { x.shape, x.dtype, x.device })
    assert.same({ 2, 6, 2, 3 }, { x:dim(), x:numel(), #x, x:size(-1) })
    assert.same({ {}, 2.5 }, { lk.tensor(2.5).shape, lk.tensor(2.5):tolist() })
    assert.same({ "bool", { true, false } }, { lk.tensor({ true, false }).dtype, lk.tensor({ true, false }):tolist() })
    assert.same({ 2, 0 }, lk.tensor({ {}, {} }).shape)
    assert.equal(math.maxinteger, lk.tensor(math.maxinteger, { dtype = "int64" }):item())
    assert.same({ 6, 21 }, lk.tensor({ x[{ 2, 3 }], x:sum() }):tolist())
  end)

  it("takes a dtype by PyTorch's name for it", function()
    local aliases = { float = "float32", double = "float64", half = "float16", long = "int64", int = "int32" }
    for name in ("float32 float64 bfloat16 float16 int64 int32 uint8 bool float double half long int"):gmatch("%S+") do
      assert.equal(aliases[name] or name, lk.tensor({ 1 }, { dtype = lk[name] }).dtype)
    end
  end)

  it("says where a table goes wrong", function()
    local cycle = {}
    cycle[1] = cycle
    expect.raises(function() lk.tensor({ { 1, 2 }, { 3 } }) end, "data[2]", "length 2", "ragged")
    expect.raises(function() lk.tensor({ { 1, 2 }, { 3, "4" } }) end, "data[2][2]", 'the string "4"')
    expect.raises(function() lk.tensor({ 1, 2, dtype = "int64" }) end, "named fields")
    expect.raises(function() lk.tensor({ 256 }, { dtype = "uint8" }) end, "256 does not fit in uint8")
    expect.raises(function() lk.tensor(cycle) end, "nested deeper")
    expect.raises(function() lk.tensor() end, "got nil")
    expect.raises(function() lk.ones({ 1 }):expand({ 1 << 40 }):tolist() end, "too large")
  end)
end)

describe("a tensor's short forms", function()
  it("take another's shape, and multiply", function()
    local v, m = lk.tensor({ 1, 2 }), lk.tensor({ { 1, 2 }, { 3, 4 } })
    expect.equal({ { 3, 6 }, { 7, 14 } }, m:mm(v:expand_as(m)))
    expect.equal({ { { 7, 10 }, { 15, 22 } } }, m:unsqueeze(1):bmm(m:flatten():view_as(m):unsqueeze(1)))
    expect.equal(5, v:dot(v:unsqueeze(1):reshape_as(v)))
    expect.raises(function() m:mm(v) end, "mm", "[2, 2] and [2]", "matmul")
  end)

  it("convert", function()
    local x = lk.tensor(2.5, { device = "cpu:1" })
    assert.same({ "float64", "int64", "cpu" }, { x:double().dtype, x:long().dtype, x:cpu().device })
    assert.equal(2.0, x:int():float():item())
    local alike = lk.tensor(1, { dtype = "int32" }):type_as(x)
    assert.same({ "float32", "cpu:1" }, { alike.dtype, alike.device })
  end)
end)

describe("a tensor's T", function()
  it("is its transpose, with a gradient, for up to two dimensions", function()
    local x = lk.tensor({ { 1, 2, 3 } }, { requires_grad = true })
    assert.same({ { { 1 }, { 2 }, { 3 } }, { 1, 2, 3 }, 1 }, { x.T:tolist(), x[1].T:tolist(), x[1][1].T:tolist() })
    x.T[2]:sum():backward()
    assert.same({ { 0, 1, 0 } }, x.grad:tolist())
    expect.raises(function() return lk.ones({ 1, 1, 1 }).T end, "at most 2 dimensions, got 3")
  end)
end)

describe("a tensor's operators", function()
  it("negate and combine masks, and refuse floating point", function()
    local a, b = lk.tensor({ 1, 1, 0, 0 }):bool(), lk.tensor({ 1, 0, 1, 0 }):bool()
    assert.same({ { 0, 0, 1, 1 }, { 1, 0, 0, 0 }, { 1, 1, 1, 0 }, { 0, 1, 1, 0 } },
      lk.stack({ ~a, a & b, a | b, a ~ b }):long():tolist())
    expect.raises(function() return ~a:float() end, "bitwise_not: expected integers or booleans, got float32")
    expect.raises(function() return 1.5 & a end, "bitwise_and: expected integers or booleans, got float32")
  end)
  it("compare identity with ==, and single elements with < and <=", function()
    local x = lk.tensor(2)
    assert.same({ true, false, true }, { x == x, x == x:clone(), rawequal(x, x:to("cpu")) })
    assert.same({ true, false, true, true }, { x < 3, x < 2, x <= 2, 1 < x })
    expect.raises(function() return lk.ones({ 2 }) < 3 end, "[2]", ":any()")
  end)
end)

describe("an error", function()
  it("names the script's line, even through a tail call into the library", function()
    local layer = lk.nn.Linear(2, 2)
    for _, call in ipairs({
      function() return layer(lk.ones({ 3 })) end,
      function() return lk.optim.SGD({}) end,
      function() return lk.dist.all_reduce(nil) end,
      function() return layer:load_state_dict({}) end,
      function() return lk.ones({ 2 }) + lk.ones({ 3 }) end,
    }) do
      local place = ("tensor_spec.lua:%d: "):format(debug.getinfo(call, "S").linedefined)
      expect.raises(call, place)
    end
  end)

  it("says why there is no GPU", function()
    if lk.device_count("cuda") > 0 then
      return pending("there is a GPU")
    end
    expect.raises(function() lk.ones({ 1 }, { device = "cuda" }) end, '"cuda" is not available', "driver")
  end)
end)

describe("printing", function()
  it("lines values up, and ends with the dtype, shape, device and history", function()
    assert.equal("tensor({{  1.0000,   2.5000},\n        {-30.0000,      nan}}, float32 [2, 2], requires_grad)",
      tostring(lk.tensor({ { 1, 2.5 }, { -30, 0 / 0 } }, { requires_grad = true })))
    assert.equal("tensor(6.0, float32 [], grad_fn = mul)", tostring(lk.tensor(3, { requires_grad = true }) * 2))
    assert.equal("tensor({ true, false}, bool [2], cpu:1)", tostring(lk.tensor({ true, false }, { device = "cpu:1" })))
    assert.equal("tensor({1.0000e-07}, float64 [1])", tostring(lk.tensor({ 1e-7 }, { dtype = "float64" })))
    assert.equal("tensor({}, float32 [0, 3])", tostring(lk.zeros({ 0, 3 })))
  end)

  it("shows only the edges of a large tensor", function()
    assert.equal("tensor({   0,    1,    2, ..., 1997, 1998, 1999}, int64 [2000])", tostring(lk.arange(0, 2000)))
    assert.is_true(#tostring(lk.zeros({ 1 }):expand({ 1000, 1000, 1000 })) < 3000)
  end)

  it("works on a freed tensor", function()
    local x = lk.ones({ 1 })
    x:free()
    assert.equal("tensor(freed)", tostring(x))
  end)
end)

describe("random streams", function()
  it("differ between ranks until seeded, are reproducible, and include math.random", function()
    local source = [[
      local lk = require("lockstep")
      local function draw() return lk.dist.all_gather_object(lk.rand({}):item() .. " " .. math.random(1 << 40)) end
      local before = draw()
      lk.manual_seed(3)
      local after = draw()
      assert(before[1]:match("^%S+") ~= before[2]:match("^%S+") and before[1]:match("%S+$") ~= before[2]:match("%S+$"))
      assert(after[1] == after[2])
      if lk.dist.rank() == 0 then print(before[1], before[2], after[1]) end
    ]]
    local first, second = job.run(2, source), job.run(2, source)
    assert.same({ 0, first.output }, { first.status, second.output })
  end)
end)
