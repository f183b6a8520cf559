local expect = require("support.expect")
local lk = require("lockstep")
local target = require("support.target")
local nn, parallel = lk.nn, lk.nn.parallel

--- Distinct devices of the type under test. With too few GPUs, logical CPU devices make up the number.
local function devices(count)
  local names = {}
  for i = 1, count do
    local on_gpu = target.type == "cuda" and i <= lk.device_count("cuda")
    names[i] = lk.empty({}, { device = (on_gpu and "cuda:" or "cpu:") .. i - 1 }).device
  end
  return names
end

local function tensor(values)
  return lk.tensor(values, { device = target.type })
end

--- A module with one weight, w = 3.
local function module_of(forward)
  local Net = nn.Module:extend("Net")
  Net.forward = forward
  local net = Net()
  net.w = nn.Parameter(tensor({ 3 }))
  return net
end

local function wrap(module, count)
  return nn.DataParallel(module, { devices = devices(count) })
end

local function scaled(self, x)
  return self.w * x
end

--- Trains two equal models, one of them wrapped, and compares their outputs and weights.
local function expect_trains_alike(build, shape)
  local alone, wrapped = build():to(target.type), build():to(target.type)
  wrapped:load_state_dict(alone:state_dict())
  local x, outputs = lk.randn(shape, { device = target.type }), {}
  for i, model in ipairs({ alone, wrap(wrapped, 3) }) do
    local optimizer = lk.optim.SGD(model:parameters(), { lr = 0.1 })
    for _ = 1, 3 do
      outputs[i] = model(x)
      outputs[i]:square():mean():backward()
      optimizer:step()
      optimizer:zero_grad()
    end
  end
  expect.close(outputs[1], outputs[2], 1e-5)
  for name, weight in pairs(alone:state_dict()) do
    expect.close(weight, wrapped:state_dict()[name], 1e-5)
  end
end

describe("replicate #device", function()
  it("F4: makes weights that are no leaves, and whose gradients sum into the original", function()
    local net = module_of(scaled)
    local replicas = parallel.replicate(net, devices(3))
    for i, replica in ipairs(replicas) do
      assert.same({ false, devices(3)[i] }, { replica.w.is_leaf, replica.w.device })
      assert.same({ "w", replica.w }, { replica:named_parameters()() })
      expect.raises(function() lk.optim.SGD(replica:parameters(), { lr = 1 }) end, "not a leaf")
      replica(lk.tensor({ i }, { device = replica.w.device })):sum():backward()
    end
    expect.equal({ 6 }, net.w.grad)
    assert.is_true(net.w.is_leaf)
  end)

  it("keeps ties, aliases and cycles, and shares tables of plain data", function()
    local net = module_of(scaled)
    net.child = module_of(scaled)
    net.child.w, net.child.parent, net.again = net.w, net, net.child
    net:register_buffer("mask", tensor({ 1 }))
    net.cache, net.rates, net.words = { { net.w, net.mask }, layer = net.child }, { [net.w] = 2 }, { "a" }
    net.cache.cache = net.cache
    local replica = parallel.replicate(net:eval(), devices(2))[2]
    assert.same({ 1, 2, false }, { #replica:parameters(), replica.rates[replica.w], replica.child.training })
    for _, pair in ipairs({
      { replica.w, replica.child.w }, { replica.w, replica.cache[1][1] }, { replica.mask, replica.cache[1][2] },
      { replica.child, replica.again }, { replica.child, replica.cache.layer }, { replica, replica.child.parent },
      { replica.cache, replica.cache.cache }, { net.words, replica.words }, { net.w, net.cache[1][1] },
    }) do
      assert.is_true(rawequal(pair[1], pair[2]))
    end
    replica.extra = nn.Parameter(tensor({ 1 }))
    assert.equal(1, #net:parameters())
  end)

  it("gives the buffers themselves only to the first replica", function()
    local net = nn.BatchNorm1d(1):to(target.type)
    local replicas = parallel.replicate(net, { target.type, target.type })
    replicas[2].running_mean:fill_(5)
    expect.equal({ 0 }, net.running_mean)
    assert.equal(net.running_mean, replicas[1].running_mean)
  end)
end)

describe("DataParallel #device", function()
  for _, name in ipairs({ "LSTM", "GRU" }) do
    it(("F4: trains a model with an %s as it trains alone"):format(name), function()
      local Tagger = nn.Module:extend("Tagger")
      function Tagger:init()
        self.rnn = nn[name](2, 3, { num_layers = 2, batch_first = true, bidirectional = true })
      end

      function Tagger:forward(x)
        return (self.rnn(x))
      end

      expect_trains_alike(Tagger, { 5, 3, 2 })
    end)
  end

  it("F4: trains a module that reads its weights from a cached list", function()
    local Cached = nn.Module:extend("Cached")
    function Cached:init()
      self.flat = {}
      self.fc = nn.Linear(2, 2)
      self.flat[1], self.flat[2] = self.fc.weight, self.fc.bias
    end

    function Cached:forward(x)
      return nn.functional.linear(self.fc(x):tanh(), table.unpack(self.flat))
    end

    expect_trains_alike(Cached, { 7, 2 })
  end)

  it("D1: lets forward use self:parameters()", function()
    local net = module_of(function(self, x)
      return self.w * x + self:parameters()[1]:square():sum()
    end)
    local y = wrap(net, 2)(tensor({ 1, 3 }))
    y:sum():backward()
    expect.equal({ 12, 18 }, y)
    expect.equal({ 16 }, net.w.grad)
  end)

  it("D2: keeps the order of rows, passes other arguments on, and calls no idle replica", function()
    for rows, calls in pairs({ [0] = 1, [1] = 1, [3] = 3, [9] = 3, [10] = 4 }) do
      local seen, x = {}, lk.arange(0, rows):to("float32", target.type)
      local net = module_of(function(self, part, absent, offset)
        assert.is_nil(absent)
        seen[#seen + 1] = part.device
        return self.w * part + offset
      end)
      expect.equal(x * 3 + 5, wrap(net, 4)(x, nil, 5))
      assert.same(devices(calls), seen)
    end
  end)

  it("follows nested inputs and outputs, and stacks scalars", function()
    local x, settings = tensor({ 1, 2, 3 }):requires_grad_(), { tag = "t" }
    local net = module_of(function(self, batch, given)
      assert.equal(settings, given)
      local y = self.w * batch.rows[1] * batch.gain
      return { y = { y }, tag = given.tag }, nil, y:sum()
    end)
    local nested, absent, sums = wrap(net, 2)({ rows = { x }, gain = tensor(2) }, settings)
    expect.equal({ 6, 12, 18 }, nested.y[1])
    expect.equal({ 18, 18 }, sums)
    assert.same({ "t", nil, x.device }, { nested.tag, absent, sums.device })
    sums:sum():backward()
    expect.equal({ 6, 6, 6 }, x.grad)
  end)

  it("cuts along dim, and joins on output_device", function()
    local lstm, x = nn.LSTM(2, 3):to(target.type), lk.randn({ 4, 3, 2 }, { device = target.type })
    local results = { nn.DataParallel(lstm, { devices = devices(2), dim = 2, output_device = "cpu:5" })(x) }
    expect.close(lstm(x), results[1])
    expect.close(select(3, lstm(x)), results[3])
    assert.equal("cpu:5", results[2].device)
  end)

  it("gives frozen and unused parameters no gradient, and runs without gradients", function()
    local net = module_of(function(self, x) return self.w * self.frozen * x end)
    net.frozen, net.unused = nn.Parameter(tensor({ 2 }), { requires_grad = false }), nn.Parameter(tensor({ 1 }))
    wrap(net, 2)(tensor({ 1, 3 })):sum():backward()
    expect.equal({ 8 }, net.w.grad)
    assert.same({}, { net.frozen.grad, net.unused.grad })
    assert.is_false(lk.no_grad(wrap(net, 2).forward, wrap(net, 2), tensor({ 1, 3 })).requires_grad)
  end)

  it("keeps the first replica's running statistics, and adds no prefix to names", function()
    local model = wrap(nn.BatchNorm1d(1):to(target.type), 2)
    model(tensor({ { 1 }, { 3 }, { 10 }, { 30 } }))
    expect.close({ 0.2 }, model:state_dict().running_mean)
    expect.equal(1, model.module.num_batches_tracked)
  end)

  it("keeps a buffer that forward replaces", function()
    local net = module_of(function(self, x)
      self.calls = self.calls + 1
      return x * self.calls
    end)
    net:register_buffer("calls", tensor(0))
    local model = wrap(net, 2)
    model(tensor({ 1, 2 }))
    expect.equal({ 2, 4 }, model(tensor({ 1, 2 })))
    expect.equal(2, net.calls)
  end)

  it("names what would do nothing inside a replica", function()
    for _, act in ipairs({
      function(self) self:zero_grad() end,
      function(self) self.w.grad = nil end,
      function(self) return self.w.grad and self.w.grad:zero_() end,
      function(self) nn.utils.clip_grad_norm_(self:parameters(), 1) end,
      function(self) self:requires_grad_(true) end,
      function(self) self:load_state_dict({ w = tensor({ 5 }) }) end,
    }) do
      local net = module_of(function(self, x)
        act(self)
        return self.w * x
      end)
      expect.raises(function() wrap(net, 2)(tensor({ 1, 2 })) end, "data_parallel_spec.lua:", "DataParallel replica",
        "outside forward")
      wrap(net, 1)(tensor({ 1, 2 })) -- on one device there is no replica
    end
  end)

  it("moves the module to a single device, and calls it there", function()
    local net = module_of(scaled)
    local y = nn.DataParallel(net, { devices = { "cpu:2" } })(tensor({ 1, 2 }))
    assert.same({ "cpu:2", { 3, 6 } }, { net.w.device, y:tolist() })
  end)

  it("uses every GPU by default, or else calls the module as it is", function()
    local model = nn.DataParallel(module_of(scaled))
    assert.equal(lk.device_count("cuda"), #model.devices)
    expect.equal({ 3, 6 }, model:to(model.devices[1] or "cpu")(tensor({ 1, 2 })))
  end)

  it("is the four steps of nn.parallel", function()
    local net = module_of(function(self, x, k) return self.w * x, x * k end)
    local inputs = parallel.scatter({ tensor({ 1, 2, 3 }), 10 }, devices(2))
    local results = parallel.gather(parallel.parallel_apply(parallel.replicate(net, devices(2)), inputs), "cpu")
    assert.same({ { 3, 6, 9 }, { 10, 20, 30 } }, { results[1]:tolist(), results[2]:tolist() })
    expect.raises(function() parallel.parallel_apply({ net }, inputs) end, "got 1 modules but 2 inputs")
  end)

  it("names the replica and the device that failed", function()
    local net = module_of(function(_, x) return x:item() == 1 and x or error("a bad row") end)
    expect.raises(function() wrap(net, 2)(tensor({ 1, 2 })) end, "a bad row", "in replica 1 on " .. devices(2)[2])
    local thrown = {}
    assert.equal(thrown, select(2, pcall(wrap(module_of(function() error(thrown) end), 2), tensor({ 1 }))))
  end)

  it("names a closure that reaches the original's weights", function()
    local layer = nn.Linear(1, 1):to(target.type)
    local net = nn.Sequential(layer, function(x) return layer(x) end)
    expect.raises(function() wrap(net, 2)(tensor({ { 1 }, { 2 } })) end, "in replica 1", "variable 'layer'", "closure")
  end)

  it("refuses what would lose rows, values or statistics", function()
    local x, loop = tensor({ 1, 2, 3 }), {}
    loop[1], loop[2] = x, loop
    local counting = module_of(function(_, part) return { rows = #part } end)
    expect.raises(function() wrap(module_of(scaled), 2)(x, tensor({ 1 })) end, "makes 2 parts but shape [1] makes 1")
    expect.raises(function() wrap(module_of(scaled), 2)(loop) end, "contains itself")
    expect.raises(function() wrap(counting, 2)(x) end, "rows is the number 2 from replica 0 but the number 1")
    expect.raises(function() wrap(module_of(scaled):to("cpu:3"), 2)(x) end, "first device", "w is on cpu:3")
    expect.raises(function() nn.DataParallel(counting, { devices = {} }) end, "a list of devices")
    expect.raises(function() nn.DataParallel(counting, { device = "cpu" }) end, "did you mean 'devices'")
  end)
end)
