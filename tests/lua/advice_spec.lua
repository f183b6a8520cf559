-- What a script is told when it misspells a name, or uses one of PyTorch's that Lockstep lacks.
local expect = require("support.expect")
local job = require("support.job")
local lk = require("lockstep")
local spelling = require("lockstep.spelling")

local nn, F, optim = lk.nn, lk.nn.functional, lk.optim

local function run(statement)
  local scope = { lk = lk, nn = nn, F = F, optim = optim, dist = lk.dist }
  setmetatable(scope, { __index = { pcall = pcall, error = error, select = select } })
  scope.x, scope.layer = lk.tensor({ -1, 2 }), nn.Linear(2, 1)
  return assert(load("\n" .. statement, "@script.lua", "t", scope))()
end

local function failure(statement)
  return expect.raises(function() run(statement) end)
end

describe("a suggestion", function()
  it("is made for a slip of the keys, or a name cut short", function()
    local names = { "bias", "batch_size", "dim", "metadata", "num_layers", "optimizer", "ranks", "std" }
    for word, meant in pairs({
      biass = "bias", bais = "bias", BatchSize = "batch_size", dims = "dim", dmi = "dim", meta = "metadata",
      layers = "num_layers", optimiser = "optimizer", rnaks = "ranks", stdev = "std",
    }) do
      assert.equal(meant, spelling.closest(word, names))
    end
  end)

  it("is not made for another word", function()
    local names = { "a", "b", "lr", "max", "quit", "help", "where", "momentum", "weight_decay" }
    local others = { "rounding_mode", "next", "exit", "step", "c", "eps", "min", "weight_norm", "", ("x"):rep(1e6) }
    for _, word in ipairs(others) do
      assert.is_nil(spelling.closest(word, names))
    end
    assert.equal("script.lua:2: sum: unknown option 'colour'; it takes dim, keepdim, dtype",
      failure("x:sum({ colour = 1 })"))
    assert.equal("script.lua:2: Linear: unknown option 'colour'; it takes bias, device, dtype",
      failure("nn.Linear(1, 1, { colour = 1 })"))
    assert.equal("there is no frobnicate",
      expect.raises(function() require("lockstep.help").text("frobnicate") end))
  end)

  it("is made at the prompt only for a close command", function()
    local process = require("support.process")
    local output = process.run({ process.lockstep, "shell" }, { input = ":next\n:qiut\nlk.cuda.is_available()\n" })
      .output
    expect.contains(output, "there is no command :next; :help", "did you mean :quit?", "Lockstep has no lk.cuda; use")
  end)
end)

describe("an option of PyTorch's", function()
  it("is accepted where it would change nothing", function()
    expect.equal({ -1, 2 },
      run("return x:to('float64', { non_blocking = true, copy = false }):cpu({ non_blocking = true })"))
    expect.equal({ 0, 2 }, run("return F.relu(x, { inplace = false })"))
    expect.equal({ 0 }, run("return lk.zeros(1, { pin_memory = true, dtype = 'int64' })"))
    run("layer:to('cpu', { non_blocking = true }):zero_grad({ set_to_none = true })")
    run("nn.DDP(layer, { device_ids = { 0 }, output_device = 0, gradient_as_bucket_view = true })")
    run("lk.data.Loader({ x }, { num_workers = 4, pin_memory = true, persistent_workers = true })")
    run("nn.utils.clip_grad_norm_(layer:parameters(), 1, { foreach = true })")

    local options = { lr = 0.5, fused = true, foreach = false, maximize = false }
    local weight = nn.Parameter(lk.ones(1))
    local opt = optim.SGD({ weight }, options)
    weight:sum():backward()
    opt:step()
    expect.equal({ 0.5 }, weight)
    assert.is_nil(opt.param_groups[1].fused)
    assert.is_true(options.fused)
  end)

  it("inplace leaves a layer's input alone, and is named where PyTorch's result would differ", function()
    for _, layer in ipairs({ nn.ReLU(true), nn.LeakyReLU({ inplace = true }), nn.Dropout(0.5, true) }) do
      local x = lk.tensor({ -1, 2 }, { requires_grad = true })
      local hidden = x * 1
      local y = layer(hidden)
      expect.equal({ -1, 2 }, hidden)
      expect.raises(function() return y + hidden end, "advice_spec.lua:", "inplace = true", "leave inplace out")
      expect.raises(function() return lk.cat({ y, hidden }) end, "inplace = true")
      layer(layer(y) + x):sum():backward()
    end
    local hidden = lk.ones(2, { requires_grad = true }) * 2
    expect.equal({ 4, 4 }, nn.Dropout(0.5, true):eval()(hidden) + hidden)
  end)

  it("is not passed on to a checkpointed function", function()
    local x = lk.ones(1, { requires_grad = true })
    expect.equal({ 2 }, lk.autograd.checkpoint(function(h, k) return h * (k or 2) end, x, { use_reentrant = false }))
  end)

  it("is explained where it would change the result, and unknown where PyTorch has none", function()
    for statement, advice in pairs({
      ["F.relu(x, { inplace = true })"] = "x:relu_()",
      ["F.dropout(x, 0.5, true, { inplace = true })"] = "use the result",
      ["x:to('cpu', { copy = true })"] = ":clone()",
      ["x:sum({ axis = 0 })"] = "called dim here, and counts from 1",
      ["optim.Adam(layer:parameters(), { maximize = true })"] = "negate the loss",
      ["layer:zero_grad({ set_to_none = false })"] = "p.grad:zero_()",
      ["nn.DDP(layer, { device_ids = { 0, 1 } })"] = "a rank has one device",
      ["dist.all_reduce(x, { async_op = true })"] = "called async here",
      ["nn.MSELoss({ size_average = false })"] = "give reduction",
      ["x:sum({ fused = true })"] = "unknown option 'fused'",
      ["x:cpu({ non_blocking = 'yes' })"] = "unknown option 'non_blocking'",
    }) do
      local message = failure(statement)
      expect.contains(message, "script.lua:2:", advice)
      assert.is_nil(message:find("did you mean"))
    end
  end)
end)

describe("a name that Lockstep lacks", function()
  it("names itself and any substitute when it is called", function()
    for statement, message in pairs({
      ["lk.complex(x, x)"] = "Lockstep has no lk.complex; keep the real",
      ["return F.fractional_max_pool2d(x)"] = "Lockstep has no F.fractional_max_pool2d; use F.adaptive_max_pool2d",
      ["nn.LazyConv1d(1, 3)"] = "Lockstep has no nn.LazyConv1d; use nn.Conv1d",
      ["optim.Rprop(layer:parameters())"] = "Lockstep has no optim.Rprop; write its update",
      ["optim.lr_scheduler.CyclicLR()"] = "Lockstep has no optim.lr_scheduler.CyclicLR; use LambdaLR",
      ["dist.init_process_group('gloo')"] = "Lockstep has no dist.init_process_group; leave it out",
      ["local polar = lk.polar; polar(x, x)"] = "Lockstep has no lk.polar; keep the real",
      ["error(select(2, pcall(lk.from_numpy, x)), 0)"] = "Lockstep has no lk.from_numpy; save the array",
      ["lk.cross_entropy(x, x)"] = "Lockstep has no lk.cross_entropy; use F.cross_entropy",
      ["lk.tolist(x)"] = "Lockstep has no lk.tolist; it is a method of tensors",
      ["lk.zeroes(1)"] = "Lockstep has no lk.zeroes; did you mean 'zeros'?",
      ["x:to_sparse()"] = "Tensor has no method 'to_sparse'; tensors are always dense",
      ["x:unsqeeze(1)"] = "Tensor has no method 'unsqeeze'; did you mean 'unsqueeze'?",
      ["layer.sample = error; nn.DDP(layer):sample()"] = "DDP has no method 'sample'; the module that it wraps has",
      ["layer:cuda()"] = "Linear has no method 'cuda'; use module:to",
      ["nn.Sequential():paramters()"] = "Sequential has no method 'paramters'; did you mean 'parameters'?",
      ["lk.data.Loader({ x }):set_epoch(1)"] = "Loader has no method 'set_epoch'; leave it out",
    }) do
      expect.contains(failure(statement), "script.lua:2: " .. message)
    end
    assert.equal("script.lua:2: Lockstep has no lk.frobnicate", failure("lk.frobnicate()"))
  end)

  it("is still nil, and leaves Lua's message for any other nil", function()
    assert.same({}, { lk.complex, F.fractional_max_pool2d, nn.LazyConv1d, lk.ones(1).to_sparse, lk.dist.get_rank })
    assert.is_false(require("lockstep.check").callable.accepts(nil))
    assert.equal("script.lua:2: attempt to call a nil value (global 'einsum')", failure("einsum()"))
    assert.equal("script.lua:2: attempt to call a nil value (field 'einsum')", failure("local t = {}; t.einsum()"))
    assert.equal("script.lua:2: attempt to call a nil value (method 'elu')", failure("local t = {}; return t:elu()"))
    assert.equal("script.lua:2: attempt to call a nil value (local 'f')", failure("local f; f()"))
  end)

  it("is refused as a dtype, where nil would have meant float32", function()
    expect.contains(failure("lk.zeros(1, { dtype = lk.int8 })"), 'unknown dtype "int8"')
  end)

  it("has no advice left over for a name that exists", function()
    local substitutes = require("lockstep.pytorch.substitutes")
    for _, namespace in ipairs(require("lockstep.help.namespaces")) do
      local prefix = ({ ["x:"] = "Tensor:", ["module:"] = "Module:" })[namespace.prefix] or namespace.prefix
      for name in pairs(namespace.members) do
        assert.is_nil(substitutes(prefix, name), prefix .. name)
      end
    end
  end)
end)

describe("a number that the default dtype would change", function()
  it("is refused, with a request for a dtype", function()
    for _, data in ipairs({ "{ 123456789 }", "16777217", "{ { 0.5, -123456789 } }", "{ 9223372036854775807 }",
      "{ lk.tensor(123456789, { dtype = 'int64' }) }", "{ 1e39 }", "{ true, 2 }" }) do
      expect.contains(failure("lk.tensor(" .. data .. ")"), "script.lua:2: tensor:", "dtype")
    end
    expect.contains(failure("lk.full({ 2 }, 123456789)"), "123456789 would become 123456792", 'dtype = "int64"')
  end)

  it("is taken with a dtype, and so is any that is exact or was never an integer", function()
    expect.equal({ 123456789 }, lk.tensor({ 123456789 }, { dtype = "int64" }))
    expect.equal({ 123456792 }, lk.full({ 1 }, 123456789, { dtype = "float32" }))
    expect.close({ 1 << 24, 1000000000, math.mininteger + 0.0, 1e10, 0.1, -math.huge, 0 / 0 },
      lk.tensor({ 1 << 24, 1000000000, math.mininteger, 1e10, 0.1, -math.huge, 0 / 0 }))
  end)
end)

describe("the boolean that == gives", function()
  it("is refused where a tensor belongs, with a pointer to eq", function()
    for _, statement in ipairs({ "_ = x * (x == 1)", "_ = (x ~= 1) * x", "_ = x + (x == x)", "_ = x / (x ~= 0)",
      "x:mul(x ~= 1)", "x:add_(x == 1)", "lk.maximum(x, x == 1)", "lk.where(x == 1, x, 0)", "x:masked_fill(x == 1, 0)",
      "_ = x[x == 1]", "x[x == 1] = 0", "_ = x:gt(0) & (x == 1)", "x:gt(0):logical_and(x ~= 1)", "lk.sum(x == 1)",
      "x:mul_(x ~= 0)", "lk.mul(x, x ~= 0)", "local keep, y = x ~= 0, x:clone(); y:mul_(keep)" }) do
      expect.contains(failure(statement), "script.lua:2:", "x:eq(y)")
    end
    expect.contains(job.run(1, "local x = require('lockstep').ones(1); (x == 1):sum()").stderr, "x:eq(y)")
  end)

  it("is still a value to store or to test for", function()
    local mask = lk.tensor({ true, false })
    local is_pair = #mask == 2
    assert.same({ true, false }, lk.mul(mask, true):tolist())
    assert.is_true(is_pair)
    assert.same({ false, true }, mask:eq(false):tolist())
    assert.same({ false, true }, lk.where(mask, false, true):tolist())
    assert.same({ true, true }, mask:masked_fill(~mask, true):tolist())
    mask[1] = false
    assert.same({ true, true }, mask:fill_(true):tolist())
  end)
end)
