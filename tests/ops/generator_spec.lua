-- Explicit generators, and getting and setting the random state.
local capture = require("backends.capture")
local declared = require("ops.harness.declared")
local expect = require("support.expect")
local job = require("support.job")
local lk = require("lockstep")
local target = require("support.target")

local nn, F, dist = lk.nn, lk.nn.functional, lk.dist
local device = target.type

local function seeded(seed)
  return lk.Generator():manual_seed(seed)
end

--- Returns the op with a generator added to its options.
local function with_generator(op, generator)
  return function(...)
    local arguments = { ... }
    local last = arguments[#arguments]
    if type(last) ~= "table" or last[1] then
      last, arguments[#arguments + 1] = {}, {}
    end
    arguments[#arguments] = { generator = generator, dtype = last.dtype, device = last.device }
    return op(table.unpack(arguments))
  end
end

describe("a generator #device", function()
  for _, case in ipairs(require("ops.cases.random")) do
    if declared[case.op].parameters.generator then
      it("gives " .. case.op .. " the draws of its seed, and leaves the process's stream alone", function()
        local op, options = declared[case.op].call, { dtype = "float32", device = device }
        lk.manual_seed(7)
        local first, second = case.draw(op, 40, options), case.draw(op, 40, options)
        local before, own = lk.get_rng_state(), with_generator(op, seeded(7))
        expect.equal(first, case.draw(own, 40, options))
        expect.equal(second, case.draw(own, 40, options))
        expect.equal(before, lk.get_rng_state())
      end)
    end
  end

  it("is taken by every random op but dropout, as in PyTorch", function()
    for _, case in ipairs(require("ops.cases.random")) do
      assert(declared[case.op].parameters.generator or declared[case.op].functional, case.op)
    end
  end)

  it("serves the initialisers", function()
    for _, name in ipairs({ "uniform_", "normal_", "trunc_normal_", "xavier_uniform_", "kaiming_normal_",
      "orthogonal_" }) do
      lk.manual_seed(2)
      local expected, before = nn.init[name](lk.empty({ 3, 4 }, { device = device })), lk.get_rng_state()
      expect.equal(expected, nn.init[name](lk.empty_like(expected), { generator = seeded(2) }))
      expect.equal(before, lk.get_rng_state())
    end
  end)

  it("goes back to a state that it gave", function()
    local generator = seeded(-5)
    local options = { generator = generator, device = device }
    lk.rand(3, options)
    local state, expected = generator:get_state(), lk.rand(5, options)
    expect.equal(expected, lk.rand(5, { generator = lk.Generator(device):set_state(state), device = device }))
    assert.equal(generator, generator:set_state(state))
    expect.equal(expected, lk.rand(5, options))
    assert.equal(-5, generator:initial_seed())
  end)

  it("is rewound for a checkpointed function's second run, and only for that", function()
    local function train(call)
      local generator = seeded(1)
      local function noisy(h)
        return (h * lk.randn_like(h, { generator = generator })):sin()
      end
      local x = lk.ones(6, { device = device, requires_grad = true })
      local y = call(noisy, noisy(call(function(h) return call(noisy, noisy(h)) end, x)))
      y:sum():backward()
      return lk.cat({ y:detach(), x.grad, lk.rand(3, { generator = generator, device = device }) })
    end
    expect.equal(train(function(fn, h) return fn(h) end), train(lk.autograd.checkpoint))
  end)

  it("advances with each replay of a captured function, and can be seeded between them", function()
    local runs = capture.compare(function(wrap)
      lk.manual_seed(4)
      local first, second, results = seeded(4), seeded(9), {}
      local step = wrap(function(x)
        local noise = lk.rand_like(x, { generator = first }) + lk.randn_like(x, { generator = second })
        return F.dropout(noise + x:bernoulli({ generator = first }), 0.25)
      end)
      for i = 1, 7 do
        results[i] = { step(lk.full({ 9 }, 0.5, { device = device })), lk.rand(i, { generator = first }) }
        if i == 5 then
          second:manual_seed(3)
        end
      end
      return results
    end)
    assert.equal(device == "cpu" and 7 or 2, runs)
  end)

  it("advances once for a checkpointed function inside a captured one", function()
    capture.compare(function(wrap)
      local generator, results = seeded(4), {}
      local weight = lk.ones(5, { device = device, requires_grad = true })
      local function noisy(h)
        return (h * lk.rand_like(h, { generator = generator })):sin()
      end
      local step = wrap(function(x)
        return lk.autograd.grad(lk.autograd.checkpoint(noisy, x * weight):sum(), { weight })[1]
      end)
      for i = 1, 5 do
        results[i] = step(lk.ones(5, { device = device }))
      end
      return results
    end)
  end)

  it("that a function seeds gives the same draws under lk.capture", function()
    capture.compare(function(wrap)
      local generator, results = lk.Generator(), {}
      local step = wrap(function(x)
        return lk.rand_like(x, { generator = generator:manual_seed(1) })
      end)
      for i = 1, 4 do
        results[i] = step(lk.ones(3, { device = device }))
      end
      return results
    end)
  end)

  it("cannot be made in a captured function, nor can the process's state be read or set", function()
    local state = lk.get_rng_state()
    for _, deed in ipairs({ lk.Generator, lk.get_rng_state, function() lk.set_rng_state(state) end }) do
      local step = lk.capture(function(x)
        deed()
        return x * 2
      end)
      local function twice()
        step(lk.ones(1, { device = device }))
        return step(lk.ones(1, { device = device }))
      end
      if device == "cpu" then
        expect.equal({ 2 }, twice())
      else
        expect.raises(twice, "a captured function cannot")
      end
    end
  end)
end)

describe("the random state #device", function()
  it("takes tensors and math.random back, and survives a file", function()
    local function draw()
      return { lk.randn(3, { device = device }):tolist(), math.random(0) }
    end
    local path, state = os.tmpname(), lk.get_rng_state()
    local expected = draw()
    lk.save(path, { state = state })
    lk.manual_seed(99)
    lk.set_rng_state(lk.load(path).state:to(device))
    os.remove(path)
    assert.same(expected, draw())
  end)

  it("can be exchanged with a generator's", function()
    local generator = lk.Generator():set_state(lk.get_rng_state())
    expect.equal(lk.rand(4), lk.rand(4, { generator = generator }))
    lk.manual_seed(0)
    lk.set_rng_state(generator:get_state())
    expect.equal(lk.rand(4), lk.rand(4, { generator = generator }))
  end)

  it("covers the substreams, but never moves a draw into one or out of it", function()
    job.on_ranks(2, function(_, _, on)
      local function is_shared(x)
        local rows = dist.all_gather(x:detach():unsqueeze(1))
        return lk.equal(rows[1], rows[2])
      end
      local Noisy, inside = nn.Module:extend("Noisy"), nil
      function Noisy:init()
        self.weight = nn.Parameter(lk.ones({ 1 }, { device = on }))
      end

      function Noisy:forward(x, state)
        if state then
          lk.set_rng_state(state)
        end
        inside = lk.get_rng_state()
        return lk.rand_like(x) * self.weight, lk.rand_like(x, { generator = seeded(1) })
      end

      lk.manual_seed(5)
      local ddp, x = nn.DDP(Noisy()), lk.ones({ 8 }, { device = on })
      local _ <close> = lk.no_grad()
      ddp(x)
      local outside = lk.get_rng_state()
      local expected, explicit = ddp(x)
      assert.is_false(is_shared(expected))
      assert.is_true(is_shared(explicit))
      expect.equal(expected, (ddp(x, outside)))
      lk.set_rng_state(inside)
      assert.is_true(is_shared(lk.rand_like(x)))
      expect.equal(expected, (ddp(x)))
    end)
  end)
end)

describe("a generator", function()
  it("returns from a checkpoint to the rank that saved it", function()
    local path = os.tmpname()
    job.on_ranks(2, function(rank)
      local generator, other = seeded(rank), lk.Generator()
      lk.rand(1 + 4 * rank, { generator = generator })
      dist.save_checkpoint(path, { noise = generator })
      dist.load_checkpoint(path, { noise = other })
      expect.equal(lk.rand(5, { generator = generator }), lk.rand(5, { generator = other }))
    end)
    os.remove(path)
  end)

  it("is left as it was by dist.verify, which blames it for a difference", function()
    job.on_ranks(2, function(rank)
      local generator = seeded(3)
      local before = generator:get_state()
      local function loss(model, x)
        return (model(x) * lk.rand({ #x, 1 }, { generator = generator })):mean()
      end
      local ok, report = dist.verify({
        model = nn.DDP(nn.Linear(2, 1)),
        loss = loss,
        quiet = true,
        batch = { lk.arange(0.0, 6):view(3, 2) + 10 * rank }
      })
      assert.is_false(ok)
      expect.contains(tostring(report), "random")
      expect.equal(before, generator:get_state())
    end)
  end)

  it("gives a Loader its seed", function()
    local function first_batch(options)
      options.shuffle, options.batch_size = true, 20
      return (lk.data.Loader({ lk.arange(20) }, options):epoch()())
    end
    expect.equal(first_batch({ seed = 6 }), first_batch({ generator = seeded(6) }))
  end)

  it("and its state are checked", function()
    expect.raises(function() lk.rand(1, { generator = 3 }) end, "generator must be made by lk.Generator")
    expect.raises(function() lk.rand(1, { generator = {} }) end, "generator must be made by lk.Generator")
    expect.raises(function() lk.randperm(3, { generator = seeded(1), seed = 1 }) end, "not both")
    expect.raises(function() lk.Generator().manual_seed(3) end, "colon")
    expect.raises(function() seeded(1.5) end, "the seed must be an integer")
    for _, state in ipairs({ lk.zeros(72, { dtype = "uint8" }), lk.zeros(0), lk.get_rng_state():narrow(1, 1, 32) }) do
      expect.raises(function() lk.set_rng_state(state) end, "set_rng_state: the state must be")
    end
  end)
end)
