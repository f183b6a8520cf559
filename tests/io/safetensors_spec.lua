local core = require("lockstep.core")
local expect = require("support.expect")
local job = require("support.job")
local process = require("support.process")
local sample = require("io.sample")
local target = require("support.target")
local lk = require("lockstep")
local nn, optim = lk.nn, lk.optim

local REFERENCE = "tests/io/fixtures/reference.safetensors"

--- Bytes tell -0 from 0, and one NaN from another.
local function summary(tensors)
  local all = {}
  for name, tensor in pairs(tensors) do
    all[name] = { tensor.dtype, tensor.shape, core.to_bytes(tensor) }
  end
  return all
end

local function round_trip(tensors, save_options, load_options)
  local folder <close> = process.folder()
  lk.save(folder.path .. "/x.safetensors", tensors, save_options)
  return lk.load(folder.path .. "/x.safetensors", load_options)
end

local function saved_bytes(tensors, options)
  local folder <close> = process.folder()
  lk.save(folder.path .. "/x.safetensors", tensors, options)
  return process.read_file(folder.path .. "/x.safetensors")
end

describe("lk.save and lk.load #device", function()
  it("read what the reference library wrote", function()
    local tensors, metadata = lk.load(REFERENCE, { device = target.type, return_metadata = true })
    assert.same(summary(sample()), summary(tensors))
    assert.same({ format = "pt" }, metadata)
    for _, tensor in pairs(tensors) do
      assert.equal(lk.zeros({}, { device = target.type }).device, tensor.device)
    end
  end)

  it("write the bytes that the reference library wrote", function()
    local tensors = sample()
    for name, tensor in pairs(tensors) do
      tensors[name] = tensor:to(target.type)
    end
    assert.equal(process.read_file(REFERENCE), saved_bytes(tensors, { metadata = { format = "pt" } }))
  end)

  it("store a view's own elements, and no history", function()
    local x = lk.arange(0, 12):to("float32"):reshape({ 3, 4 }):to(target.type):requires_grad_()
    local views = { column = x[{ {}, 2 }], row = x[3], turned = x:t(), wide = x[1]:expand({ 2, 4 }), sum = x:sum() }
    local loaded = round_trip(views)
    assert.same(summary(views), summary(loaded))
    assert.same({ 1, 5, 9 }, loaded.column:tolist())
    assert.same({ "cpu", false, true }, { loaded.sum.device, loaded.sum.requires_grad, loaded.sum.is_leaf })
  end)

  it("keep a tensor that is larger than the pieces a GPU's data moves in", function()
    local x = lk.arange(0, (1 << 20) + 1001)
    local loaded = round_trip({ x = x:to(target.type) }, nil, { device = target.type })
    assert.is_true(lk.equal(x, loaded.x:to("cpu")))
  end)

  it("give each name of a tied tensor its own copy", function()
    local w = lk.ones({ 2 }, { device = target.type })
    local loaded = round_trip({ a = w, b = w })
    loaded.a:add_(1)
    assert.same({ { 2, 2 }, { 1, 1 } }, { loaded.a:tolist(), loaded.b:tolist() })
  end)

  it("R5: keep weights tied through a move, a save, a load and a wrap", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/tied.safetensors"
    job.on_ranks(2, function(rank, _, device)
      local function tied(value)
        local model = nn.Sequential(nn.Linear(1, 1, { bias = false }), nn.Linear(1, 1, { bias = false }))
        model[2].weight = model[1].weight
        model[1].weight:detach():fill_(value)
        return model:to("cpu:1"):to(device)
      end
      lk.save(path, tied(3):state_dict())
      local model = tied(-1)
      model:load_state_dict(lk.load(path))
      local ddp = nn.DDP(model)
      assert.equal(1, #ddp:parameters())

      ddp(lk.tensor({ { 1 + 2 * rank } }, { device = device })):sum():backward()
      expect.close({ { 12 } }, model[2].weight.grad)
      optim.SGD(ddp:parameters(), { lr = 0.1 }):step()
      lk.dist.barrier()
      lk.save(path, ddp:state_dict())
      local trained = lk.load(path)
      expect.close({ { { 1.8 } }, { { 1.8 } } }, { trained["0.weight"]:tolist(), trained["1.weight"]:tolist() })
    end)
  end)
end)

describe("lk.save and lk.load", function()
  it("open a file that release 0.1 wrote", function()
    local tensors, metadata = lk.load("tests/io/fixtures/lockstep-0.1.safetensors", { return_metadata = true })
    local layer = nn.Linear(2, 1)
    assert.same({}, layer:load_state_dict(tensors, { strict = false }).missing_keys)
    expect.equal({ { 12.5 } }, layer(lk.tensor({ { 10, 1 } })))
    tensors.weight, tensors.bias = nil, nil
    assert.same(summary(sample()), summary(tensors))
    assert.same({ epoch = "3", note = "two\nlines" }, metadata)
  end)

  it("keep the bits of a NaN", function()
    local tensors = { nan = core.from_bytes("\x01\x00\xa0\xff", { 1 }, "float32") }
    assert.same(summary(tensors), summary(round_trip(tensors)))
  end)

  it("keep any text as metadata, and return it only on request", function()
    local metadata = { [""] = "", json = '{"a": [1]}', control = "\0\1\n\127", ["名"] = "😀" }
    assert.same({ {}, metadata }, { round_trip({}, { metadata = metadata }, { return_metadata = true }) })
    assert.same({ {}, {} }, { round_trip({}, nil, { return_metadata = true }) })
    assert.equal(1, select("#", round_trip({}, { metadata = metadata })))
  end)

  it("write the same bytes in every process", function()
    local folder <close> = process.folder()
    local stem = folder.path .. "/"
    job.on_ranks(2, function(rank)
      local tensors, metadata = {}, {}
      for i = 1, 50 do
        local n = rank == 0 and i or 51 - i
        tensors["t" .. n], metadata["k" .. n] = lk.full({ n % 3 }, n), tostring(n)
      end
      lk.save(stem .. rank, tensors, { metadata = metadata })
    end)
    assert.equal(process.read_file(stem .. 0), process.read_file(stem .. 1))
  end)

  it("hold no tensor's memory afterwards", function()
    collectgarbage()
    local before, x = lk.memory_stats().live, lk.zeros({ 1000 })
    round_trip({ x = x }).x:free()
    x:free()
    assert.equal(before, lk.memory_stats().live)
  end)

  it("name what is wrong with their arguments", function()
    local folder <close> = process.folder()
    local path, x, freed = folder.path .. "/x", lk.ones({ 1 }), lk.ones({ 1 })
    freed:free()
    for _, case in ipairs({
      { "the path comes first", { x = x }, path },
      { "the path must be a string, got the number 1", 1, {} },
      { "the path holds a NUL", path .. "\0.bak", {} },
      { "the path is empty", "", {} },
      { "a table of name to tensor, got a tensor", path, x },
      { "pass its :state_dict()", path, nn.Linear(1, 1) },
      { "name must be a string, got the number 1", path, { x } },
      { "'step' must be a tensor, got the number 6", path, { x = x, step = 6 } },
      { "'inner' must be a tensor, got a table", path, { inner = { x = x } } },
      { "'gone' has been freed", path, { gone = freed } },
      { "name holds a NUL", path, { ["a\0b"] = x } },
      { "is not UTF-8", path, { ["\xff"] = x } },
      { "reserves the name '__metadata__'", path, { __metadata__ = x } },
      { "metadata 'step' must be a string", path, {}, { metadata = { step = 6 } } },
      { "metadata 'raw' is not UTF-8", path, {}, { metadata = { raw = "\xff" } } },
      { "did you mean 'metadata'", path, {}, { meta = {} } },
    }) do
      expect.raises(function() lk.save(table.unpack(case, 2)) end, "safetensors_spec.lua:", "save: ", case[1])
    end
    assert.equal("", process.run({ "ls", "-A", folder.path }).output)
    expect.raises(function() lk.load(REFERENCE .. "\0") end, "load: path holds a NUL")
    expect.raises(function() lk.load(REFERENCE, { devise = "cpu" }) end, "did you mean 'device'")
    expect.raises(function() lk.load(REFERENCE, { device = "tpu" }) end, "tpu")
  end)
end)
