local adam = require("checkpoint.adam")
local expect = require("support.expect")
local job = require("support.job")
local pieces = require("lockstep.checkpoint.pieces")
local process = require("support.process")
local training = require("checkpoint.training")
local written = require("optim.written")
local lk = require("lockstep")
local nn, optim, dist = lk.nn, lk.optim, lk.dist

describe("the pieces of a tensor", function()
  it("are small, and hold its elements in order", function()
    for _, shape in ipairs({ {}, { 0, 1 << 20 }, { 1 << 20, 0 }, { 300001 }, { 700, 301 }, { 2, 3, 140001 } }) do
      local tensor = lk.rand(shape)
      local flat, done = tensor:reshape({ tensor:numel() }), 0
      for _, piece in ipairs(pieces.of(shape)) do
        assert.is_true(piece.offset == done and piece.count <= 1 << 17)
        assert.is_true(lk.equal(flat:narrow(1, done + 1, piece.count), pieces.view(tensor, piece):reshape({ -1 })))
        done = done + piece.count
      end
      assert.equal(tensor:numel(), done)
    end
  end)
end)

describe("a checkpoint #device", function()
  it("is saved and loaded within 2 MiB of the memory that the run holds", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/run"
    job.on_ranks(2, function(rank, _, device)
      local function new(class)
        local ddp = nn.DDP(nn.Sequential(nn.Linear(1024, 768, { device = device }),
          nn.Linear(768, 1, { device = device })))
        return { model = ddp, optimizer = class(ddp:parameters()), own = lk.zeros({ 3, 1 << 18 }, { device = device }) }
      end
      local function held()
        collectgarbage()
        return lk.memory_stats(device).live + (device == "cpu" and 0 or lk.memory_stats("cpu").live)
      end
      local function digest(run)
        local core, state = require("lockstep.core"), run.optimizer:state_dict().state[1]
        return core.digest(run.model.module[1].weight) ..
          core.digest(state.exp_avg or state.mean) .. core.digest(run.own)
      end
      for _, class in ipairs({ optim.AdamW, written.Sign }) do
        local run = new(class)
        run.model(lk.ones({ 1, 1024 }, { device = device })):sum():backward()
        run.optimizer:step()
        run.optimizer:zero_grad()
        run.own:uniform_():add_(rank)
        local expected = digest(run)
        local limit = held() + (2 << 20)
        local function within_limit(call)
          lk.set_memory_limit(limit)
          call(path, run)
          lk.set_memory_limit()
          assert.is_true(expected == digest(run))
        end
        within_limit(dist.save_checkpoint)
        run.own:zero_()
        within_limit(dist.load_checkpoint) -- in the middle of a run
        run = nil -- luacheck: ignore 311
        collectgarbage()
        run = new(class)
        within_limit(dist.load_checkpoint)
      end
    end)
  end)

  it("changes nothing when a wrapper on one rank refuses its layout", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/run"
    job.on_ranks(2, function(rank)
      dist.save_checkpoint(path, training.advance(training.new(7), 3))
      local expected = training.bits(training.advance(training.new(99), 2))
      local run, set_layout = training.new(99), nn.DDP.set_layout
      local before = training.bits(run)
      nn.DDP.set_layout = rank == 1 and function() error("no room for buckets") end or set_layout
      expect.raises(function() dist.load_checkpoint(path, run) end, "on rank 1", "no room for buckets")
      nn.DDP.set_layout = set_layout
      assert.is_true(before == training.bits(run))
      assert.is_true(expected == training.bits(training.advance(run, 2)))
    end)
  end)

  it("carries master weights, so that a 16-bit run resumes with the same bits", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/run"
    job.on_ranks(1, function()
      local whole, resumed = adam.advance(adam.new(1e-3), 1, 4), adam.new(1e-3)
      dist.save_checkpoint(path, whole)
      dist.load_checkpoint(path, resumed)
      local function master(run)
        return adam.advance(run, 5, 8).optimizer:state_dict().state[4].master_weights
      end
      expect.equal(master(whole), master(resumed))
      assert.is_true(resumed.narrow[1]:item() < 1)
    end)
  end)

  it("is not replaced by weights or state that are not finite, on any rank", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/run"
    job.on_ranks(2, function(rank, _, device)
      local function new()
        local run = { model = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1)):to(device), best = lk.tensor(0 / 0) }
        run.model:register_buffer("mask", lk.full({ 2 }, -math.huge))
        run.model:register_buffer("large", lk.full({ 4 }, 60000, { dtype = "float16" }))
        run.gain = { nn.Parameter(lk.ones({ 1 }, { device = device })) }
        run.optimizer = optim.SGD(run.gain, { momentum = 0.9, per_rank = true })
        return run
      end
      dist.save_checkpoint(path, new())
      local good = process.read_file(path)
      for message, spoil in lk.pairs({
        ["model.0.bias holds a NaN"] = function(run) run.model[1].bias:detach():fill_(0 / 0) end,
        ["model.1.running_var holds an infinity"] = function(run) run.model[2].running_var:fill_(math.huge) end,
        ["ema.fc.weight holds a NaN"] = function(run) run.ema = { ["fc.weight"] = lk.tensor({ 0 / 0 }) } end,
        ["gain.1 holds an infinity"] = function(run) run.gain[1]:detach():fill_(math.huge) end,
        ["the state that 'optimizer' has for parameter 1 of group 1 holds a NaN"] = function(run)
          local state = run.optimizer:state_dict()
          state.state[1].momentum_buffer = lk.tensor({ 0 / 0 })
          run.optimizer:load_state_dict(state)
        end,
      }) do
        local run = new()
        if rank == 1 then
          spoil(run)
        end
        expect.raises(function() dist.save_checkpoint(path, run) end, "on rank 1", message, "check_finite = false")
        assert.is_true(good == process.read_file(path))
        dist.save_checkpoint(path .. ".bad", run, { check_finite = false })
      end
    end)
  end)

  it("names tensors that differed between the ranks on another number of them, but not batch statistics", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/run"
    job.on_ranks(3, function(rank, _, device)
      local run = training.advance(training.new(7, true), 2)
      run.seen = { rows = lk.full({ 2 }, rank + 1, { device = device }), note = ("\xff"):rep(rank + 1) }
      run.equal = 5
      dist.save_checkpoint(path, run)
    end)
    local result = job.on_ranks(2, function(_, _, device)
      local run, rows = training.new(99, true), lk.zeros({ 2 }, { device = device })
      run.seen = { rows = rows }
      expect.raises(function() dist.load_checkpoint(path, run) end, "saved by 3 ranks", "'seen.", "differed")
      local state = dist.load_checkpoint(path, run, {
        merge = {
          seen = function(values)
            return { rows = values[1].rows + values[2].rows + values[3].rows, note = values[3].note }
          end,
          equal = function(values) return #values * values[1] end,
        },
      })
      expect.equal({ 6, 6 }, rows)
      assert.same({ "\xff\xff\xff", 15 }, { run.seen.note, state.equal })
    end)
    expect.contains(result.stderr, "batch statistics")
  end)

  it("says so if the file is written to while it is being loaded", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/run"
    local meddler = {
      state_dict = function() return 1 end,
      load_state_dict = function() process.write_file(path, process.read_file(path) .. "more") end,
    }
    dist.save_checkpoint(path, { model = nn.Linear(1, 1), meddler = meddler })
    expect.raises(function()
      dist.load_checkpoint(path, { model = nn.Linear(1, 1), meddler = meddler })
    end, "written to while it was being read", "load a checkpoint again")
  end)
end)
