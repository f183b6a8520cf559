local expect = require("support.expect")
local job = require("support.job")
local process = require("support.process")
local training = require("checkpoint.training")
local lk = require("lockstep")
local dist = lk.dist

local function refuses(call, path, given, ...)
  return expect.raises(function()
    call(path, given)
  end, ...)
end

describe("D4: load_checkpoint", function()
  it("names a truncation at every length, and a change to any byte, and leaves the model alone", function()
    local folder <close> = process.folder()
    local path, model = folder.path .. "/run", lk.nn.Linear(2, 2)
    dist.save_checkpoint(path, { model = lk.nn.Linear(2, 2), step = 6, mask = lk.ones({ 2 }, { dtype = "bool" }) })
    local whole, before = process.read_file(path), model.weight:tolist()
    for at = 1, #whole do
      process.write_file(path, whole:sub(1, at - 1))
      refuses(dist.load_checkpoint, path, { model = model }, path .. " is damaged", "truncated")
      for _, flipped in ipairs({ 0x01, 0x29, 0xff }) do -- the second turns the header's padding into tabs
        process.write_file(path, whole:sub(1, at - 1) .. string.char(whole:byte(at) ~ flipped) .. whole:sub(at + 1))
        refuses(dist.load_checkpoint, path, { model = model }, path .. " is damaged")
      end
    end
    expect.equal(before, model.weight)
  end)

  it("fails on every rank, and forgives only an absent file", function()
    local folder <close> = process.folder()
    local empty, plain = folder.write("empty", ""), folder.path .. "/plain"
    lk.save(plain, { w = lk.ones({ 1 }) })
    job.on_ranks(3, function()
      local function forgiving(path, given)
        return dist.load_checkpoint(path, given, { missing_ok = true })
      end
      assert.is_nil(forgiving(plain .. "-not", {}))
      refuses(dist.load_checkpoint, plain .. "-not", {}, "on rank 0: cannot open", "No such file")
      refuses(forgiving, empty, {}, "truncated")
      refuses(forgiving, plain, {}, "is not a checkpoint", "lk.load")
      refuses(forgiving, plain .. "/below", {}, "Not a directory")
      refuses(forgiving, "tests", {}, "a directory")
    end)
  end)

  it("refuses a later version, and metadata that makes no sense", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/run"
    for message, metadata in pairs({
      ["format version 2, from Lockstep 9"] = { lockstep_checkpoint = "2", written_by = "9" },
      ["does not describe the ranks"] = { lockstep_checkpoint = "1", ranks = "[1]" },
      ["lacks the tensor 'w'"] = {
        lockstep_checkpoint = "1",
        ranks = '[{"layouts":[],"random":{"seed":0,"position":0,"lua":[]},"values":{"w":{"tensor":"w"}}}]',
      },
    }) do
      require("lockstep.core").save_safetensors(path, {}, metadata, true)
      refuses(dist.load_checkpoint, path, {}, message)
    end
  end)

  it("changes nothing on any rank when one object on one rank does not fit #device", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/run"
    job.on_ranks(3, function(rank)
      local saved = training.advance(training.new(7, true), 6)
      saved.zz_last = lk.nn.Linear(2, 2)
      dist.save_checkpoint(path, saved)
      local expected = training.bits(training.advance(training.advance(training.new(99, true), 1), 2))

      local run = training.advance(training.new(99, true), 1)
      local random = require("lockstep.random")
      local state = random.state()
      run.zz_last = lk.nn.Linear(2, rank == 1 and 3 or 2)
      random.set_state(state)
      refuses(dist.load_checkpoint, path, run, "on rank 1: 'zz_last' does not fit", "weight has shape [2, 2]")
      run.zz_last, run.teacher = nil, run.zz_last
      refuses(dist.load_checkpoint, path, run, "has no 'teacher'; it has 'loader', 'model'")
      assert.is_true(expected == training.bits(training.advance(run, 2)))
    end)
  end)
end)

describe("D4: save_checkpoint", function()
  it("fails on every rank when the disk is full, and leaves only the old file", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/run"
    job.on_ranks(3, function(rank)
      dist.save_checkpoint(path, { step = 1 })
      assert(rank > 0 or os.execute("prlimit --pid $PPID --fsize=100000"))
      refuses(dist.save_checkpoint, path, { step = 2, w = lk.zeros({ 1 << 16 }) }, path, "File too large")
      refuses(dist.save_checkpoint, path .. "s/run", {}, "No such file")
      assert.same({ step = 1 }, dist.load_checkpoint(path))
    end)
    assert.equal("run\n", process.run({ "ls", "-A", folder.path }).output)
  end)

  it("leaves the old state or the new when it is killed", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/run"
    for attempt = 1, 6 do
      local result = job.attempt(2, function(rank)
        for step = 1, math.maxinteger do
          dist.save_checkpoint(path, { step = step, w = lk.full({ 1 << 20 }, step), own = lk.tensor(step + rank) })
          if step == 1 and rank == attempt % 2 then
            os.execute(("(sleep 0.0%d; kill -KILL $PPID) &"):format(attempt))
          end
        end
      end)
      expect.contains(result.stderr, "SIGKILL")
      job.on_ranks(2, function(rank)
        local state = dist.load_checkpoint(path)
        assert.is_true(state.w:eq(state.step):all() and state.own:item() == state.step + rank)
      end)
    end
  end)

  it("refuses unreduced gradients, on every rank", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/run"
    job.on_ranks(2, function(rank, _, device)
      local run = training.new(7)
      if rank == 1 then
        run.model:no_sync(function()
          run.model(lk.ones({ 1, 5 }, { device = device })):sum():backward()
        end)
      end
      refuses(dist.save_checkpoint, path, run, "on rank 1: parameter 0.weight of 'model' has an unreduced gradient")
      refuses(dist.save_checkpoint, path, { optimizer = run.optimizer }, "unreduced")
      assert.is_nil(io.open(path))
      run.model:sync()
      dist.save_checkpoint(path, run)
    end)
  end)

  it("says what it cannot save", function()
    local cycle, model = {}, lk.nn.Linear(1, 1)
    cycle.next = cycle
    for message, given in pairs({
      ["a.1 is a function"] = { a = { print } },
      ["a.next holds itself"] = { a = cycle },
      ["a has a table as a key"] = { a = { [{}] = 1 } },
      ["a.1 has a state_dict, so it needs a key of its own"] = { a = { model } },
      ["each entry needs a name"] = { model },
      ["got one object"] = model,
    }) do
      refuses(dist.save_checkpoint, "unwritten", given, "failures_spec.lua:", "save_checkpoint: ", message)
    end
    refuses(dist.save_checkpoint, {}, {}, "the path must be a string")
  end)
end)
