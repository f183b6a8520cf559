local expect = require("support.expect")
local lk = require("lockstep")
local nn = lk.nn

local function times(factor)
  return function(_, _, output)
    return output * factor
  end
end

describe("forward hooks", function()
  local x = lk.tensor({ -1, 2 })

  it("see the module, its inputs and its output, until they are removed", function()
    local model, seen = nn.Sequential(nn.ReLU()), {}
    local handle = model[1]:register_forward_hook(function(module, inputs, output)
      seen[#seen + 1] = { module == model[1], #inputs, inputs[1]:tolist(), output:tolist() }
    end)
    expect.equal({ 0, 2 }, model(x))
    model[1]:forward(x)
    handle:remove()
    handle:remove()
    model(x)
    assert.same({ { true, 1, { -1, 2 }, { 0, 2 } } }, seen)
  end)

  it("replace the output, in order", function()
    local layer = nn.Identity()
    layer:register_forward_hook(times(2))
    do
      local _ <close> = layer:register_forward_hook(function(_, _, y) return y + 1 end, { prepend = true })
      expect.equal({ 0, 6 }, layer(x))
    end
    expect.equal({ -2, 4 }, layer(x))
  end)

  it("replace the inputs with values or with a list", function()
    local loss = nn.MSELoss()
    loss:register_forward_pre_hook(function(_, inputs) return inputs[1] * 3, inputs[2] end)
    loss:register_forward_pre_hook(function(_, inputs) return { inputs[1], inputs[2] * 2 } end)
    loss:register_forward_pre_hook(function(_, inputs) return inputs end)
    expect.equal(2.5, loss(x, x))
  end)

  it("pass on several values, and nils among them", function()
    local Echo = nn.Module:extend("Echo")
    function Echo.forward(_, ...)
      return ...
    end

    local echo, count = Echo(), nil
    echo:register_forward_hook(function(_, inputs, ...)
      count = { inputs.n, select("#", ...) }
    end)
    assert.same(table.pack(1, nil, 3, nil), table.pack(echo(1, nil, 3, nil)))
    assert.same({ 4, 4 }, count)
  end)

  it("may remove themselves while they run, and be added twice", function()
    local layer, double, once = nn.Identity(), times(2), nil
    once = layer:register_forward_hook(function() once:remove() end)
    local first = layer:register_forward_hook(double)
    layer:register_forward_hook(double)
    expect.equal({ -4, 8 }, layer(x))
    first:remove()
    expect.equal({ -2, 4 }, layer(x))
  end)

  it("run in each replica, which they are given", function()
    local layer, devices = nn.Linear(2, 1), {}
    local batch = lk.randn({ 4, 2 })
    local expected = layer(batch) * 2
    layer:register_forward_hook(function(module, _, output)
      devices[#devices + 1] = module.weight.device
      return output * 2
    end)
    expect.close(expected, nn.DataParallel(layer, { devices = { "cpu:0", "cpu:1" } })(batch))
    assert.same({ "cpu", "cpu:1" }, devices)
  end)

  it("run again when a checkpoint is recomputed", function()
    local layer = nn.Tanh()
    layer:register_forward_pre_hook(function(_, inputs) return inputs[1] * 3 end)
    layer:register_forward_hook(times(2))
    local leaf = lk.tensor({ 0.1, -0.2 }, { requires_grad = true })
    lk.autograd.checkpoint(layer, leaf):sum():backward()
    expect.close(6 * (1 - (leaf * 3):tanh():square()), leaf.grad)
  end)

  it("do not keep their module alive", function()
    local alive = setmetatable({}, { __mode = "k" })
    do
      local layer = nn.Identity()
      layer:register_forward_hook(function() return layer end)
      alive[layer] = true
    end
    collectgarbage()
    assert.is_nil(next(alive))
  end)

  it("refuse what is no function, and leave errors their layer", function()
    local model = nn.Sequential(nn.Linear(3, 1))
    expect.raises(function() model:register_forward_hook(3) end, "the hook must be a function")
    model[1]:register_forward_pre_hook(function() end)
    expect.raises(function() model(x) end, "layer 0, Linear")
  end)
end)
