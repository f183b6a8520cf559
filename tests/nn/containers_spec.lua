local expect = require("support.expect")
local lk = require("lockstep")
local nn = lk.nn

local function names(module)
  local found = {}
  for name in module:named_parameters() do
    found[#found + 1] = name
  end
  return found
end

local function layer()
  return nn.Linear(1, 1, { bias = false })
end

describe("ModuleList", function()
  it("is an array, whose entries have PyTorch's names", function()
    local a, b, c, d = layer(), layer(), layer(), layer()
    local list = nn.ModuleList({ b }):append(c):insert(1, a):extend(nn.ModuleList({ d }))
    assert.equal(4, #list)
    for i, module in ipairs(list) do
      assert.equal(({ a, b, c, d })[i], module)
      assert.equal(module.weight, list:parameters()[i])
    end
    assert.same({ "0.0.weight", "0.1.weight", "0.2.weight", "0.3.weight" }, names(nn.Sequential(list)))
    list:eval()
    assert.is_false(d.training)
  end)

  it("counts negative positions from the end, as Sequential and their subclasses do", function()
    local a, b = layer(), layer()
    local lists = { nn.ModuleList({ a, b }), nn.Sequential(a, b), nn.Sequential:extend("Stack")(a, b) }
    lists[4] = nn.ModuleList:extend("Chain")({ a, b })
    for _, list in ipairs(lists) do
      assert.is_true(list[-1] == b and list[-2] == a and list[-3] == nil and list[-4] == nil)
    end
  end)

  it("gives pairs nothing but its modules", function()
    local a, b, seen = layer(), layer(), {}
    for key, module in pairs(nn.ModuleList({ a, b })) do
      seen[#seen + 1] = key == #seen + 1 and module
    end
    assert.is_true(#seen == 2 and seen[1] == a and seen[2] == b)
  end)

  it("saves a shared layer under each of its names", function()
    local shared = layer()
    local list = nn.ModuleList({ shared, shared })
    assert.same({ "0.weight" }, names(list))
    expect.equal(shared.weight, list:state_dict()["1.weight"])
  end)

  it("can be subclassed", function()
    local Chain = nn.ModuleList:extend("Chain")
    function Chain:forward(x)
      return self[2](self[1](x))
    end

    expect.equal({ 0.5 }, Chain({ nn.ReLU(), nn.Sigmoid() })(lk.tensor({ -3 })))
  end)

  it("refuses misuse", function()
    expect.raises(function() nn.ModuleList(layer(), layer()) end, "a list of modules")
    expect.raises(function() nn.ModuleList({ layer(), nn.ReLU }) end, "entry 2 must be a module")
    expect.raises(function() nn.ModuleList():insert(0, layer()) end, "from 1 to 1")
    expect.raises(function() nn.ModuleList()(1) end, "cannot be called")
  end)
end)

describe("ModuleDict", function()
  it("keeps the order of assignment", function()
    local dict = nn.ModuleDict({ wte = layer(), h = nn.ModuleList({ layer() }) })
    dict.extra = layer()
    assert.same({ "h.0.weight", "wte.weight", "extra.weight" }, names(dict))
    local visited = {}
    for name, module in pairs(dict) do
      visited[#visited + 1] = name
      assert.equal(module, dict:values()[#visited])
    end
    assert.same({ "h", "wte", "extra" }, visited)
    assert.equal(3, #dict)
  end)

  it("refuses a name that the module needs", function()
    expect.raises(function() nn.ModuleDict({ train = layer() }) end, "'train' would hide")
    expect.raises(function() nn.ModuleDict({ layer() }) end, "a name must be a string")
  end)
end)
