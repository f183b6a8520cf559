local crowd = require("hosts.crowd")
local expect = require("support.expect")
local job = require("support.job")
local process = require("support.process")
local training = require("checkpoint.training")
local lk = require("lockstep")
local dist = lk.dist

describe("a checkpoint #device", function()
  it("D5: gives the same bits after a restart, in the middle of an epoch or at its end", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/after-"
    job.on_ranks(3, function(rank)
      local run = training.advance(training.new(7, true), 10)
      process.write_file(path .. "all-" .. rank, training.bits(run))
      for _, steps in ipairs({ 0, 4, 6 }) do
        run = training.advance(training.new(7, true), steps)
        run.step = steps
        dist.save_checkpoint(path .. steps, run)
      end
    end)
    local result = job.on_ranks(3, function(rank)
      for _, steps in ipairs({ 0, 4, 6 }) do
        local run = training.new(99, true)
        local state = dist.load_checkpoint(path .. steps, run)
        assert.equal(steps, state.step)
        assert.is_true(process.read_file(path .. "all-" .. rank) == training.bits(training.advance(run, 10 - steps)))
      end
    end)
    assert.equal("", result.stderr)
    local tensors = lk.load(path .. 6)
    assert.is_nil(tensors["model.0.weight@1"])
    assert.is_false(lk.equal(tensors["model.1.0.running_mean"], tensors["model.1.0.running_mean@2"]))
  end)

  it("resumes on fewer ranks and on more, and says what is not exact", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/run"
    job.on_ranks(2, function(rank)
      local run = training.advance(training.new(7), 6)
      run.own = rank
      dist.save_checkpoint(path, run)
      lk.save(path .. ".expected", training.advance(training.new(7), 10).model:state_dict())
    end)
    for _, ranks in ipairs({ 1, 4 }) do
      local result = job.on_ranks(ranks, function()
        local run = training.new(99)
        expect.raises(function()
          dist.load_checkpoint(path, run)
        end, "resume_spec.lua:", "'own' differed between the ranks (0 on rank 0, and 1 on rank 1)", "merge")
        assert.equal("0,1", dist.load_checkpoint(path, run, {
          merge = { own = function(values) return table.concat(values, ",") end },
        }).own)
        local draws, seen = dist.all_gather_object({ lk.rand({ 1 }):item(), math.random() }), {}
        for _, draw in ipairs(draws) do
          assert.is_nil(seen[draw[1]] or seen[draw[2]])
          seen[draw[1]], seen[draw[2]] = true, true
        end
        local weights = training.advance(run, 4).model:state_dict()
        for name, expected in pairs(lk.load(path .. ".expected")) do
          expect.close(expected, weights[name], 1e-5)
        end
      end)
      expect.contains(result.stderr, "saved by 2 ranks and is loaded on " .. ranks, "not exact")
      assert.equal(1, select(2, result.stderr:gsub("warning", "")))
    end
  end)

  it("keeps ranks that were seeded alike on one stream, when there are more of them", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/run"
    job.on_ranks(1, function()
      lk.manual_seed(5)
      dist.save_checkpoint(path, { drawn = { lk.rand({ 9 }), math.random() } })
    end)
    job.on_ranks(2, function()
      lk.manual_seed(5)
      dist.load_checkpoint(path)
      local draws = dist.all_gather_object({ lk.rand({ 1 }):item(), math.random() })
      assert.same(draws[1], draws[2])
    end)
  end)

  it("returns each rank's plain data exactly, and only rank 0 needs to see the file", function()
    local folder <close> = process.folder()
    local shared = folder.path .. "/run"
    job.on_ranks(3, function(rank, _, device)
      local path = rank == 0 and shared or "/nowhere/run"
      local data = {
        integers = { math.maxinteger, math.mininteger, 0 },
        floats = { 1.0, -0.0, 0.1, 5e-324, math.huge, -math.huge, 0 / 0, -(0 / 0) },
        strings = { "", "é\0", "\xff\xfe", ("x"):rep(5000), ["\xff"] = "key" },
        mixed = { 1, nil, 3, [0.5] = true, [false] = {}, tensor = "a", float = "b", table = { bytes = 1 } },
        names = { ["a.b"] = lk.ones({ 1 }), a = { b = lk.zeros({ 1 }) }, ["a@1"] = lk.zeros({ 0, 2 }) },
        __metadata__ = lk.tensor(rank, { dtype = "bool" }),
        __checksum__ = lk.arange(0, 6):reshape({ 2, 3 }):t():to(device):to("bfloat16"),
        own = { rank, lk.full({ rank }, rank, { device = device }), ("\xff"):rep(rank) },
        no = false,
        last_only = rank == 2 or nil,
      }
      dist.save_checkpoint(path, data)
      local encode = require("lockstep.dist.serialise").encode
      assert.is_true(encode(data) == encode(dist.load_checkpoint(path, { no = true })))
    end)
  end)

  it("takes any object with a state_dict, and loads into a model that is not wrapped", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/run"
    job.on_ranks(2, function(rank)
      local function counter(count)
        return {
          state_dict = function()
            return count
          end,
          load_state_dict = function(_, saved)
            count = saved
          end,
        }
      end
      local run = training.advance(training.new(7), 2)
      run.counter = counter(10 + rank)
      dist.save_checkpoint(path, run)
      local fresh = { counter = counter(0), model = training.new(99).model.module }
      local state = dist.load_checkpoint(path, fresh)
      assert.equal(10 + rank, fresh.counter:state_dict())
      expect.equal(run.model.module[1].weight, fresh.model[1].weight)
      assert.same(run.loader:state_dict(), state.loader)
    end)
  end)

  it("from release 0.1 still opens, and continues as that release did", function()
    job.on_ranks(2, function(rank)
      local run = training.new(99, true)
      local state = dist.load_checkpoint("tests/checkpoint/fixtures/lockstep-0.1.safetensors", run)
      assert.same({ 6, "\xff\0", math.huge, rank }, { state.step, state.bytes, state.best, state.rank })
      expect.close(state.after_10_steps, training.advance(run, 4).model.module[1].weight, 1e-4)
    end)
  end)
end)

describe("a checkpoint of several hosts", function()
  it("resumes with the same bits, though only the first host sees the file", function()
    if not crowd.has_gloo then
      return pending("the Gloo plug-in is not built")
    end
    local folder <close> = process.folder()
    crowd.succeed(crowd.on_hosts(2, 2, ([[
      local training, path = require("checkpoint.training"), dist.rank() < 2 and %q or "/nowhere"
      local run = training.advance(training.new(7, true), 6)
      dist.save_checkpoint(path, run)
      local expected = training.bits(training.advance(training.new(7, true), 10))
      run = training.new(99, true)
      dist.load_checkpoint(path, run)
      assert(expected == training.bits(training.advance(run, 4)))
    ]]):format(folder.path .. "/run")))
  end)
end)

describe("D3: evaluation", function()
  for _, ranks in ipairs({ 2, 8 }) do
    it(("counts each of 5 samples once on %d ranks"):format(ranks), function()
      job.on_ranks(ranks, function()
        local _ <close> = lk.no_grad()
        local scores = lk.tensor({ { 1, 0 } }):expand({ 5, 2 })
        local labels = lk.tensor({ 0, 1, 1, 1, 1 }, { dtype = "int64" })
        local right, count = 0, 0
        for x, y in lk.data.Loader({ scores, labels }, { batch_size = 2 }):epoch() do
          right, count = right + x:argmax(2):eq(y):sum():item(), count + #y
        end
        assert.same({ 5, 0.2 }, { dist.all_reduce(lk.tensor(count)):item(), dist.global_mean(right, count) })
      end)
    end)
  end
end)
