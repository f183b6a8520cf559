local expect = require("support.expect")
local gpu = require("backends.gpu")
local job = require("support.job")
local lk = require("lockstep")
local nn, dist, Loader = lk.nn, lk.dist, lk.data.Loader

--- A step of a fresh model, which passes any further arguments to its forward, and the wrapper.
local function trainer(device, options, wrap)
  local Net = nn.Module:extend("Net")
  function Net:init()
    self.weight = nn.Parameter(lk.ones({ 1 }, { device = device }))
  end

  function Net:forward(x)
    return (type(x) == "table" and x.rows or x):float() * self.weight
  end

  local ddp = nn.DDP(Net(), options)
  local optimizer = lk.optim.SGD(ddp:parameters(), { lr = 1e-3 })
  local step = (wrap or function(fn) return fn end)(function(...)
    optimizer:zero_grad()
    ddp(...):sum():backward()
    optimizer:step()
  end)
  return function(...)
    step(...)
    lk.synchronize()
  end, ddp
end

--- The step at which training on `batch(step)` fails, and why.
local function failing_step(step, batch, steps)
  for i = 1, steps do
    local ran, failure = pcall(step, batch(i))
    if not ran then
      return i, failure
    end
  end
  return nil
end

describe("the ranks' Loaders #device", function()
  it("are named in the first step if they differ, before any weight changes", function()
    job.on_ranks(3, function(rank, _, device)
      local last, ids = rank == 2 and 1 or 0, lk.arange(0, 24, { device = device })
      local function advanced(loader, state)
        loader:load_state_dict(state)
        return loader
      end
      for _, case in ipairs({
        { "seed", Loader(ids, { shuffle = true, seed = last }), "rank 2 has seed = 1, and rank 0 has seed = 0" },
        { "batch size", Loader(ids, { batch_size = 2 + last }), "rank 2 has 9 rows over all ranks" },
        { "length", Loader(ids:narrow(1, 1, 24 - last)), "rank 2 has 23 rows" },
        { "contents", Loader(ids:narrow(1, 1 + 8 * rank, 8)), "do not cut it by rank" },
        { "contents", Loader({ ids, ids:clamp(0, 23 - last) }), "rank 2 has tensor 2" },
        { "shuffle", Loader(ids, { shuffle = last == 1 }), "shuffle = true" },
        { "epoch", advanced(Loader(ids, { shuffle = true }), { epoch = last }), "rank 2 has epoch 2" },
        { "position", advanced(Loader(ids), { epoch = 1, position = 3 * last }), "a start after row 3" },
      }) do
        local step, ddp = trainer(device)
        expect.raises(function()
          for batch in case[2]:epoch() do step(batch) end
        end, "inputs_spec.lua:", "differ in " .. case[1], case[3])
        assert.equal(1, ddp.module.weight:item())
      end

      local step, listed = trainer(device), {}
      step(ids + rank)
      for batch in Loader(ids, { shuffle = true, seed = rank }):epoch() do
        listed[#listed + 1] = batch
      end
      expect.raises(function() step(listed[1]) end, "Loaders (made at", "seed = ")

      step = trainer(device)
      lk.no_grad(function()
        for _ in Loader(ids:narrow(1, 1 + 8 * rank, 8)):epoch() do end -- luacheck: ignore
      end)
      expect.raises(function() step(ids + rank) end, "differ in contents")
    end)
  end)

  it("are compared with no wrapper too, if the loop communicates", function()
    for _, seeds_differ in ipairs({ false, true }) do
      job.on_ranks(2, function(rank, _, device)
        local ids, steps = lk.arange(0, 100, { device = device }), 0
        for _ in rank == 0 and Loader(ids + 1):epoch() or function() end do end -- luacheck: ignore
        local ran, failure = pcall(function()
          for batch in Loader(ids, { shuffle = true, seed = seeds_differ and rank or 0 }):epoch() do
            steps = steps + dist.all_reduce(batch * 0 + 1):item() // 2
          end
        end)
        assert.same({ not seeds_differ, seeds_differ and 2 or 50 }, { ran, steps })
        if seeds_differ then
          expect.contains(failure, "inputs_spec.lua:", "rank 1 has seed = 1, and rank 0 has seed = 0")
        end
      end)
    end
  end)

  it("are named if one has no batch, as when only rank 0 can read the data", function()
    local result = job.attempt(2, function(rank, _, device)
      local step = trainer(device)
      if rank == 1 then
        expect.raises(function() lk.data.read_csv("/dev/stdin") end, "only one rank can read a pipe")
      end
      for batch in Loader(lk.ones({ rank == 0 and 8 or 0 }, { device = device })):epoch() do step(batch) end
      dist.barrier()
    end)
    assert.equal(1, result.status)
    expect.contains(result.stderr, "On rank 1, a Loader (made at tests/ddp/inputs_spec.lua:", "is 0 rows", "a pipe")
  end)

  it("raise no alarm over what has no effect, or over what one rank does alone", function()
    job.on_ranks(2, function(rank, _, device)
      local ids, step, ddp = lk.arange(0, 8, { device = device }), trainer(device)
      local train = Loader(ids, { batch_size = 2, seed = rank })
      for _ = 1, 2 do
        for batch in train:epoch() do
          if rank == 0 then
            for other in Loader(ids * 2, { batch_size = 1 }):epoch() do ddp.module(other) end
            Loader(ids * 3):epoch()()
          end
          step(batch)
        end
        for batch in (rank == 0 and train or Loader(lk.zeros({ 0 }))):epoch() do lk.no_grad(ddp, batch) end
      end

      for _, rows in ipairs({ ids, rank == 0 and ids + 1 or nil }) do
        lk.no_grad(function() Loader(rows):epoch()() end)
      end
      local alone = { dist.new_group({ 0 }), dist.new_group({ 1 }) }
      for batch in Loader(ids + 100 * rank, { group = alone[rank + 1] }):epoch() do step(batch) end
      local twice = lk.arange(0, 4, { device = device }):unsqueeze(2):expand({ 4, 2 }):flatten()
      for batch in Loader(twice):epoch() do step(batch) end
      ddp:join(function()
        for batch in train:epoch() do
          step(batch)
          if rank == 1 then break end
        end
      end)
      assert.equal(18, ddp:stats().reductions)
    end)
  end)
end)

describe("a wrapper's inputs #device", function()
  local _, on_simulator = gpu.spec_makers(it, pending)

  it("are named once they have been equal on all ranks, and changing, for three steps", function()
    job.on_ranks(2, function(rank, _, device)
      lk.manual_seed(0)
      local function draw()
        return lk.randint(0, 1000, { 8 }, { device = device })
      end
      local at, failure = failing_step(trainer(device), draw, 5)
      assert.equal(3, at)
      expect.contains(failure, "inputs_spec.lua:", "the same inputs", "same_inputs = true")

      local repeated
      assert.equal(3, (failing_step(trainer(device), function() return { rows = draw(), mode = "train" }, 7 end, 5)))
      assert.equal(3, (failing_step(trainer(device), function() return lk.randn({ 9000 }):to(device) end, 5)))
      assert.equal(5, (failing_step(trainer(device), function(i)
        repeated = i % 2 == 1 and draw() or repeated
        return repeated
      end, 8)))
      assert.equal(device == "cpu" and 3 or 4, (failing_step(trainer(device, nil, lk.capture), draw, 8)))
      if device == "cpu" then
        assert.equal(23, (failing_step(trainer(device), function(i) return draw() + (i <= 20 and rank or 0) end, 30)))
      end
    end)
  end)

  it("may be equal if that is declared, if they are constant, or if something else differs", function()
    job.on_ranks(3, function(rank, _, device)
      lk.manual_seed(0)
      local function draw()
        return lk.rand({ 8 }, { device = device })
      end
      local constant, learned = draw(), draw():requires_grad_()
      assert.is_nil((failing_step(trainer(device, { same_inputs = true }), draw, 5)))
      for name, batch in require("lockstep.pairs")({
        constant = function(i) return constant:clone(), i end,
        ["on one rank"] = function() return draw() + (rank == 2 and 1 or 0) end,
        ["for two steps"] = function(i) return draw() + (i % 3 == 0 and rank or 0) end,
        ["a second tensor"] = function() return draw(), { constant + rank } end,
        ["a number"] = function() return draw(), rank end,
        ["a function"] = function() return draw(), print end,
        ["from weights"] = function(i) return learned * i end,
        ["a few batches"] = function(i) return constant * (i <= 4 and (i + rank) % 4 or i % 4) end,
      }) do
        assert.same({}, { (failing_step(trainer(device), batch, 9)) }, name)
      end
    end)
  end)

  on_simulator("cost no wait for a GPU after the first step", function()
    local result = job.on_ranks(2, function(rank, _, device)
      local differing, constant = nn.DDP(nn.Linear(2, 1):to(device)), nn.DDP(nn.Linear(2, 1):to(device))
      local fed, x = nn.DDP(nn.Linear(2, 1):to(device)), lk.ones({ 8, 2 }, { device = device })
      local next_batch = Loader(x):epoch()
      for step = 1, 4 do
        gpu.begin_part("step " .. step)
        differing(x * (step + rank)):sum():backward()
        constant(x):sum():backward()
        fed((next_batch())):sum():backward()
      end
      gpu.begin_part("end")
    end, gpu.TRACED)
    local parts = gpu.traced_calls(result, 0)
    assert.is_true(parts["step 1"]["host wait"] > 0)
    assert.same({}, { parts["step 2"]["host wait"], parts["step 3"]["host wait"], parts["step 4"]["host wait"] })
  end)
end)
