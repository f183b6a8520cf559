-- Calls as PyTorch scripts spell them, each against a plainer spelling.
local expect = require("support.expect")
local lk = require("lockstep")
local target = require("support.target")
local nn, F = lk.nn, lk.nn.functional

local function random(...)
  return lk.randn({ ... }, { device = target.type })
end

describe("an op #device", function()
  it("takes its arguments under PyTorch's names", function()
    local names = { lk = lk, F = F, x = random(2, 2), y = random(2, 2), z = random(2, 2), v = random(2) }
    for named, plain in lk.pairs({
      ["lk.sum({ input = x, dim = 1 })"] = "x:sum(1)",
      ["lk.add({ input = x, other = y, alpha = 2 })"] = "x:add(y, { alpha = 2 })",
      ["lk.zeros({ size = { 2, 3 } })"] = "lk.zeros(2, 3)",
      ["lk.randint(1, { size = { 2 } })"] = "lk.zeros(2):long()",
      ["x:new_full({ 2 }, { fill_value = 3 })"] = "x:new_full({ 2 }, 3)",
      ["lk.arange({ start = 1, ['end'] = 4 })"] = "lk.arange(1, 4)",
      ["x:clone():lerp_({ ['end'] = y, weight = 0.3 })"] = "x:lerp(y, 0.3)",
      ["x:addcdiv({ tensor1 = y, tensor2 = z })"] = "x:addcdiv(y, z)",
      ["x:pow({ exponent = 2 })"] = "x ^ 2",
      ["x:clamp_min({ min = 0 }):clamp_max({ max = 1 })"] = "x:clamp(0, 1)",
      ["x:mm({ mat2 = y }):mv({ vec = v }):outer({ vec2 = v })"] = "x:mm(y):mv(v):outer(v)",
      ["x:scatter(2, y:argmax(2, true), { value = 1 })"] = "x:scatter(2, y:argmax(2, true), 1)",
      ["x:split({ split_size = 1 })[2]"] = "x:narrow(1, 2, 1)",
      ["x:tensor_split({ sections = 2 })[2]"] = "x:narrow(1, 2, 1)",
      ["lk.where(z:gt(0), { input = x, other = y })"] = "lk.where(z:gt(0), x, y)",
      ["x:where(z:gt(0), y)"] = "lk.where(z:gt(0), x, y)",
      ["x:where(z:gt(0), { other = 1 })"] = "lk.where(z:gt(0), x, 1)",
      ["x:where({ condition = z:gt(0), other = y })"] = "lk.where(z:gt(0), x, y)",
      ["z:gt(0):where(x, y)"] = "lk.where(z:gt(0), x, y)",
    }) do
      expect.equal(load("return " .. plain, plain, "t", names)(), load("return " .. named, named, "t", names)())
    end
    expect.raises(function() return names.x:add({ other = 1, b = 2 }) end, "b is given twice")
    expect.raises(function() return names.x:add({ exponent = 1 }) end, "unknown option 'exponent'")
  end)
end)

describe("autograd.grad #device", function()
  it("takes PyTorch's names, its order, and several outputs", function()
    local x, weight = random(3):requires_grad_(), random(3)
    local expected = 2 * x:detach() * weight
    expect.close(expected, lk.autograd.grad({ outputs = x * x, inputs = x, grad_outputs = weight })[1])
    expect.close(expected, lk.autograd.grad({ x * x }, { x }, { grad_outputs = { weight } })[1])
    assert.is_true(lk.autograd.grad(x * x, x, weight, true, true)[1].requires_grad)
    local outputs = { x * x, x:sum() }
    expect.close(expected + 1, lk.no_grad(lk.autograd.grad, outputs, x, { weight })[1])
    expect.raises(function() lk.autograd.grad({ x:sum(), x * x }, x) end, "output 2 has shape [3]")
    expect.raises(function() lk.autograd.grad(x * x, x, { weight, weight }) end, "2 grad_outputs for 1 outputs")
  end)
end)

describe("a layer #device", function()
  it("of attention takes its inputs by name", function()
    local model, x, y = nn.Transformer(4, 2, 1, 1, 8, 0):to(target.type), random(3, 2, 4), random(2, 2, 4)
    local attention = model.encoder.layers[1].self_attn
    expect.equal(attention(x, y, -y), (attention({ query = x, key = y, value = -y })))
    expect.equal(model(x, y), model({ src = x, tgt = y }))
    expect.equal(model(x, y), model.decoder({ tgt = y, memory = model.encoder({ src = x }) }))
    expect.equal({ { 0 } }, nn.Transformer.generate_square_subsequent_mask({ sz = 1 }))
  end)

  it("with inplace trains, and guards its input", function()
    for name in ([[AlphaDropout CELU Dropout Dropout1d Dropout2d Dropout3d ELU FeatureAlphaDropout Hardsigmoid Hardswish
      Hardtanh LeakyReLU Mish RReLU ReLU ReLU6 SELU SiLU]]):gmatch("%S+") do
      local x = (name == "Dropout3d" and random(2, 2, 2, 2) or random(2, 2, 2)):requires_grad_()
      local hidden = x * 1
      nn[name]({ inplace = true })(hidden):sum():backward()
      collectgarbage()
      expect.raises(function() return hidden + 1 end, name .. ": ", "inplace = true")
    end
  end)

  it("with spectral_norm iterates once where an MLP would be fused", function()
    local normalise = nn.utils.parametrizations.spectral_norm
    local model = nn.Sequential(normalise(nn.Linear(16, 16)), nn.GELU("tanh"), normalise(nn.Linear(16, 16)))
    for name, buffer in model:to(target.type):named_buffers() do
      buffer:copy_(F.normalize(random(#buffer) + #name, 2, 1)) -- far from where the iteration ends
    end
    local apart, x = model:clone(), random(8, 16)
    lk.autocast("bfloat16", function() return model(x), apart[3](apart[2](apart[1](x))) end)
    for name, buffer in apart:named_buffers() do
      expect.equal(buffer, model:get_buffer(name))
    end
  end)
end)

describe("clipping #device", function()
  it("takes its limit by name", function()
    local x = lk.zeros(2, { device = target.type, requires_grad = true })
    x.grad = x:new_tensor({ 3, 12 })
    nn.utils.clip_grad_value_(x, { clip_value = 4 })
    nn.utils.clip_grad_norm_(x, { max_norm = 1 })
    expect.close({ 0.6, 0.8 }, x.grad, 1e-5)
  end)
end)
