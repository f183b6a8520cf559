-- module:clone, finding a module's members by name, and the containers of parameters.
local expect = require("support.expect")
local lk = require("lockstep")
local target = require("support.target")
local nn = lk.nn

local function names_of(module)
  local names = {}
  for name in module:named_parameters() do
    names[#names + 1] = name
  end
  return names
end

describe("module:clone #device", function()
  it("has equal weights and buffers of its own, tied and frozen alike, and no gradients", function()
    local model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2)):to(target.type)
    model[3].weight, model.extras = model[1].weight, { scale = nn.Parameter(lk.ones(1)), sizes = { 1, 2 } }
    model[1].bias.requires_grad = false
    local x = lk.randn(4, 2):to(target.type)
    model(x):sum():backward()
    local copy = model:eval():clone()
    assert.same(names_of(model), names_of(copy))
    expect.equal(model(x), copy(x))
    assert.is_true(rawequal(copy[1].weight, copy[3].weight) and copy[1].weight.requires_grad)
    assert.same({ false, false }, { copy[1].bias.requires_grad, copy[2].training })
    assert.is_nil(copy[1].weight.grad)

    local before = model(x):tolist()
    for _, tensor in pairs(copy:state_dict()) do
      tensor:zero_()
    end
    copy.extras.sizes[1] = 5
    expect.equal(before, model(x))
    assert.same({ 1, 2 }, model.extras.sizes)
  end)

  it("points closures and hooks at the copy's layers, and shares their other variables", function()
    local Net, calls = nn.Module:extend("Net"), 0
    function Net:init()
      local inner = nn.Linear(1, 1, { bias = false })
      local function apply(x)
        return inner(x)
      end
      self.inner, self.library = inner, math
      self.forward = function(_, x)
        calls = calls + 1
        return apply(x)
      end
      self:register_forward_hook(function(_, _, y) return y + self.inner.weight:sum() end)
    end

    local model = Net()
    local copy = model:clone()
    nn.init.constant_(model.inner.weight, 2)
    nn.init.constant_(copy.inner.weight, 3)
    assert.same({ 22, 33, 2 }, { model(lk.tensor { 10 }):item(), copy(lk.tensor { 10 }):item(), calls })
    assert.equal(math, copy.library)
  end)

  it("refuses a DDP wrapper", function()
    expect.raises(function() nn.Sequential(nn.DDP(nn.Linear(1, 1))):clone() end, "a DDP wrapper cannot be copied")
  end)
end)

describe("get_submodule and its kin", function()
  it("take the names that the listings give", function()
    local model = nn.Module()
    model.blocks = { nn.ReLU(), nn.Sequential(nn.BatchNorm1d(2)) }
    local norm = model.blocks[2][1]
    assert.equal(model, model:get_submodule(""))
    assert.equal(norm, nn.DDP(model):get_submodule("blocks.1.0"))
    assert.is_true(rawequal(norm.bias, model:get_parameter("blocks.1.0.bias")))
    assert.is_true(rawequal(norm.running_var, model:get_buffer("blocks.1.0.running_var")))
    expect.raises(function() model:get_submodule("blocks.2") end, "has no module called 'blocks.2'", "count from 0")
    expect.raises(function() model:get_parameter("blocks.1.0.running_var") end, "has no parameter called")
  end)
end)

describe("the containers of parameters", function()
  it("make a parameter of each tensor, under PyTorch's names", function()
    local model, kept = nn.Module(), nn.Parameter(lk.ones(1))
    model.list = nn.ParameterList({ kept, lk.zeros(2) }):append(lk.zeros(3))
    model.list[4] = lk.zeros(4)
    model.dict = nn.ParameterDict({ b = lk.ones(1), a = lk.ones(2) })
    model.dict.c = lk.ones(3)
    assert.same({ "list.0", "list.1", "list.2", "list.3", "dict.a", "dict.b", "dict.c" }, names_of(model))
    assert.is_true(rawequal(kept, model.list[1]) and model.list[-1].requires_grad)
    assert.same({ 4, 3, { "a", "b", "c" } }, { #model.list, #model.dict, model.dict:keys() })
    assert.equal(3, model.dict:values()[3]:numel())
    expect.raises(function() nn.ParameterList({ nn.ReLU() }) end, "entry 1 must be a tensor")
    expect.raises(function() nn.ParameterDict({ train = kept }) end, "would hide")
    expect.raises(function() model.list(kept) end, "cannot be called")
  end)
end)
