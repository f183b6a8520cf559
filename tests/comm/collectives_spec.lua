local expect = require("support.expect")
local job = require("support.job")
local lk = require("lockstep")
local dist = lk.dist

describe("collectives #device", function()
  for _, ranks in ipairs({ 1, 2, 3 }) do
    it(("give every reduction, in every dtype, on %d ranks"):format(ranks), function()
      job.on_ranks(ranks, function(rank, world, device)
        local function values(of)
          return { of + 1, 3 - of, 2 }
        end
        local folds = {
          sum = function(a, b) return a + b end,
          avg = function(a, b) return a + b end,
          product = function(a, b) return a * b end,
          max = math.max,
          min = math.min,
        }
        for op, fold in pairs(folds) do
          local expected = values(0)
          for i = 1, 3 do
            for other = 1, world - 1 do
              expected[i] = fold(expected[i], values(other)[i])
            end
            expected[i] = op == "avg" and expected[i] / world or expected[i]
          end
          for _, dtype in ipairs({ "float32", "float64", "bfloat16", "float16", "int64", "int32", "uint8" }) do
            local t = lk.tensor(values(rank), { dtype = dtype, device = device })
            if op ~= "avg" or t:is_floating_point() then
              assert.is_true(rawequal(t, dist.all_reduce(t, { op = op })))
              expect.close(expected, t, op == "avg" and 1e-6 or 0) -- NCCL scales each term before it sums
            end
          end
        end
        local flags = lk.tensor({ rank == 0, true, false }, { device = device })
        expect.equal({ true, true, false }, dist.all_reduce(flags:clone()))
        expect.equal({ world == 1, true, false }, dist.all_reduce(flags, { op = "min" }))
      end)
    end)

    it(("sum tensors that take from one round to many, back to back, on %d ranks"):format(ranks), function()
      job.on_ranks(ranks, function(rank, world, device)
        for count = 8191, device == "cpu" and 300000 or 9000, 16381 do
          local positions = lk.arange(0, count, { device = device }):to("float32")
          local sum = dist.all_reduce(positions * (rank + 1))
          assert.is_true(lk.equal(positions * (world * (world + 1) // 2), sum), count)
        end
      end)
    end)

    it(("move the right parts at every size, on %d ranks"):format(ranks), function()
      job.on_ranks(ranks, function(rank, world, device)
        -- The largest takes several rounds of every buffer, and no part is a whole number of them.
        for _, rows in ipairs({ 0, 1, 2731, device == "cpu" and 70001 or 9001 }) do
          local function data(of, count)
            return (lk.arange(0, 3 * count) + 1000000 * of):reshape({ count, 3 }):to(device)
          end
          local function joined(count_of, first_of)
            local parts = {}
            for other = 0, world - 1 do
              local first = first_of and first_of(other) or 0
              parts[other + 1] = data(other, first + count_of(other)):narrow(1, first + 1, count_of(other))
            end
            return lk.cat(parts), lk.stack(count_of(0) == count_of(1) and parts or { parts[1] }):sum(1)
          end
          local function same(expected, actual)
            assert.is_true(lk.equal(expected, actual))
          end
          local root = world - 1
          local everyone, total = joined(function() return rows end)
          same(total, dist.all_reduce(data(rank, rows)))
          same(data(root, rows), dist.broadcast(data(rank, rows), { src = root }))
          same(rank == root and total or data(rank, rows), dist.reduce(data(rank, rows), { dst = root }))
          same(everyone, dist.all_gather(data(rank, rows)))

          local uneven = joined(function(of) return rows * of end)
          same(uneven, dist.all_gather(data(rank, rows * rank)))
          local gathered = dist.gather(data(rank, rows * rank), { dst = root })
          assert.is_true(rank == root and lk.equal(uneven, gathered) or gathered == nil)

          local mine, summed = joined(function() return rows end, function() return rank * rows end)
          same(mine, dist.all_to_all(data(rank, rows * world)))
          same(summed, dist.reduce_scatter(data(rank, rows * world)))
          same(mine:narrow(1, root * rows + 1, rows), dist.scatter(data(rank, rows * world), { src = root }))
        end
      end)
    end)
  end

  it("reduce a strided view in place (C4)", function()
    job.on_ranks(2, function(rank, _, device)
      local t = lk.tensor({ { 1, 2 }, { 3, 4 } }, { device = device }) * (rank == 0 and 1 or 10)
      dist.all_reduce(t[{ {}, 1 }])
      expect.equal(rank == 0 and { { 11, 2 }, { 33, 4 } } or { { 11, 20 }, { 33, 40 } }, t)
    end)
  end)

  it("give each key of a pairs loop its own sum (C7)", function()
    job.on_ranks(2, function(rank, _, device)
      local names, metrics = { "loss", "accuracy", "f1", "recall", "precision", "tokens", "norm", "rate" }, {}
      for i = 1, #names do
        local place = rank == 0 and i or #names + 1 - i
        metrics[names[place]] = lk.tensor(place * (rank + 1), { device = device })
      end
      for _, t in pairs(metrics) do
        dist.all_reduce(t)
      end
      for place, name in ipairs(names) do
        expect.equal(3 * place, metrics[name])
      end
    end)
  end)

  it("gather scalars, and report each rank's rows", function()
    job.on_ranks(3, function(rank, _, device)
      expect.equal({ 0, 1, 2 }, dist.all_gather(lk.tensor(rank, { device = device })))
      local gathered, sizes = dist.all_gather(lk.ones({ 2 - rank, 4 }, { device = device }), { return_sizes = true })
      assert.same({ { 3, 4 }, { 2, 1, 0 } }, { gathered.shape, sizes })
    end)
  end)

  it("send and receive between pairs, in order", function()
    job.on_ranks(3, function(rank, _, device)
      local count = device == "cpu" and 300000 or 3000
      if rank == 0 then
        dist.send(lk.arange(0, count, { device = device }), 2)
        dist.send(lk.tensor({ 7, 8 }, { device = device }), 2)
      elseif rank == 2 then
        local large = lk.empty({ count }, { dtype = "int64", device = device })
        local grid = lk.zeros({ 2, 2 }, { device = device })
        assert.is_true(lk.equal(lk.arange(0, count, { device = device }), dist.recv(large, 0)))
        dist.recv(grid[{ {}, 2 }], 0)
        expect.equal({ { 0, 7 }, { 0, 8 } }, grid)
      end
    end)
  end)

  it("run in subgroups, with ranks of the world as roots", function()
    job.on_ranks(3, function(rank, _, device)
      local ends, alone = dist.new_group({ 2, 0 }), dist.new_group({ 1 })
      local t = lk.tensor({ rank + 1 }, { device = device })
      assert.same({ ({ 0, -1, 1 })[rank + 1], 2 }, { dist.rank(ends), dist.world_size(ends) })
      if rank == 1 then
        expect.raises(function() dist.all_reduce(t, { group = ends }) end, "rank 1 is not in the group", "ranks 0, 2")
        expect.equal({ 2 }, dist.all_gather(t, { group = alone }))
      else
        expect.equal({ 1, 3 }, dist.all_gather(t, { group = ends }))
        expect.equal({ 3 }, dist.broadcast(t:clone(), { group = ends, src = 2 }))
      end
      expect.equal({ 6 }, dist.all_reduce(t))
    end)
  end)

  for _, thread in ipairs({ "0", "1" }) do
    it("finish async calls in any order of waiting, with LOCKSTEP_COMM_THREAD=" .. thread, function()
      job.on_ranks(3, function(rank, _, device)
        local works = {}
        for i = 1, 150 do -- more than the board holds
          local t = lk.full({ i % 7 == 0 and 9000 or 2 }, i * rank, { device = device })
          works[i] = i % 10 == 0 and dist.all_gather(t, { async = true }) or dist.all_reduce(t, { async = true })
        end
        for step = 1, 150 do
          local i = rank == 0 and step or 151 - step
          expect.equal(i % 10 == 0 and 2 * i or 3 * i, works[i]:wait():max())
        end
        assert.is_true(rawequal(works[10]:wait(), works[10]:wait()))
        assert.equal(150, dist.stats().collectives)
      end, { env = { LOCKSTEP_COMM_THREAD = thread } })
    end)
  end

  it("carry plain data and tensors as objects", function()
    job.on_ranks(2, function(rank, _, device)
      local value = { rank = rank, half = 0.5, [true] = false, text = "a\0b", { { 1, 2 }, {} }, math.mininteger }
      local all = dist.all_gather_object(value)
      assert.same(value, all[rank + 1])
      assert.same({ 0, 1, "integer" }, { all[1].rank, all[2].rank, math.type(all[2].rank) })
      local sent = lk.tensor({ { 1, 2 }, { 3, 4 } }, { dtype = "bfloat16", device = device }):t()
      local got = dist.broadcast_object(rank == 1 and { t = sent } or print, { src = 1 }).t
      assert.same({ "bfloat16", device, { { 1, 3 }, { 2, 4 } } }, { got.dtype, got.device, got:tolist() })
      assert.is_nil(dist.broadcast_object(nil))
      assert.is_false(dist.broadcast_object(false, { async = true }):wait())
    end)
  end)
end)

describe("collectives on shared memory", function()
  it("sum in rank order, so that every rank and every run gets the same bits", function()
    job.on_ranks(4, function(rank, world)
      local function data(of)
        lk.manual_seed(of)
        return lk.randn({ 100003 }) * 10.0 ^ of
      end
      local expected = data(0)
      for other = 1, world - 1 do
        expected = expected + data(other)
      end
      assert.is_true(lk.equal(expected, dist.all_reduce(data(rank))))
      assert.is_true(lk.equal(expected[{ { 1, 9 } }], dist.all_reduce(data(rank)[{ { 1, 9 } }])))
    end)
  end)

  it("let a ring send before it receives", function()
    job.on_ranks(3, function(rank, world)
      dist.send(lk.tensor({ rank }), (rank + 1) % world)
      expect.equal({ (rank - 1) % world }, dist.recv(lk.empty({ 1 }), (rank - 1) % world))
      local sending = dist.send(lk.full({ 1000000 }, rank), (rank + 1) % world, { async = true })
      expect.equal((rank - 1) % world, dist.recv(lk.empty({ 1000000 }), (rank - 1) % world):mean())
      sending:wait()
    end)
  end)

  it("do not deadlock on async calls that two groups make in different orders", function()
    job.on_ranks(2, function(rank)
      local groups = { dist.new_group({ 0, 1 }), dist.new_group({ 0, 1 }) }
      local first = dist.all_reduce(lk.full({ 200000 }, 1 + rank), { group = groups[1 + rank], async = true })
      local second = dist.all_reduce(lk.full({ 200000 }, 10), { group = groups[2 - rank] })
      expect.equal(rank == 0 and 12 or 11, second:mean())
      expect.equal(rank == 0 and 11 or 12, first:wait():mean())
    end)
  end)

  it("queue any number of async sends", function()
    job.on_ranks(2, function(rank)
      for i = 1, 200 do
        dist.send(lk.tensor(i + rank), 1 - rank, { async = true })
      end
      for i = 1, 200 do
        expect.equal(i + 1 - rank, dist.recv(lk.empty({}), 1 - rank))
      end
    end)
  end)

  it("keep the order of async calls on one strided view", function()
    job.on_ranks(2, function()
      local column = lk.ones({ 2, 2 })[{ {}, 1 }]
      local first, second = dist.all_reduce(column, { async = true }), dist.all_reduce(column, { async = true })
      second:wait()
      expect.equal({ 4, 4 }, first:wait())
    end)
  end)

  it("scatter to ranks that pass no tensor", function()
    job.on_ranks(2, function(rank)
      local whole = rank == 0 and lk.tensor({ { 1, 2 }, { 3, 4 } }) or nil
      expect.equal({ { 2 * rank + 1, 2 * rank + 2 } }, dist.scatter(whole))
    end)
  end)

  it("hold every rank at a barrier", function()
    job.on_ranks(3, function(rank)
      lk.sleep(rank * 0.05)
      local arrived = lk.time()
      dist.barrier()
      local left = lk.time()
      for _, time in ipairs(dist.all_gather_object(arrived)) do
        assert.is_true(time <= left)
      end
    end)
  end)

  it("complete an async call that a rank never waits for, even through os.exit", function()
    job.on_ranks(2, function(rank)
      local work = dist.all_reduce(lk.ones({ 1000000 }), { async = true })
      if rank == 0 then
        os.exit(0)
      end
      lk.sleep(0.1)
      expect.equal(2, work:wait():mean())
    end)
  end)

  it("work among more ranks than cores", function()
    job.on_ranks(16, function(rank, world)
      for step = 1, 50 do
        expect.equal(step * world * (world - 1) / 2, dist.all_reduce(lk.full({ 20000 }, step * rank)):max())
        expect.equal(lk.arange(0, world), dist.all_gather(lk.tensor(rank)))
      end
    end)
  end)
end)
