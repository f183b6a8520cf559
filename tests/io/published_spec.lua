-- Files as Python's libraries and people publish them.
local expect = require("support.expect")
local json = require("lockstep.json")
local process = require("support.process")
local target = require("support.target")
local lk = require("lockstep")

local SHARDS = "tests/io/fixtures/shards/"

describe("an index of shards", function()
  it("gives the tensors of them all, with integers widened #device", function()
    local tensors, metadata = lk.load(SHARDS .. "model.safetensors.index.json",
      { device = target.type, return_metadata = true })
    for name, tensor in pairs(tensors) do
      tensors[name] = { tensor.dtype, tensor:tolist() }
    end
    assert.same({
      int8 = { "int32", { -128, 7, 127 } },
      int16 = { "int32", { -32768, 7, 32767 } },
      uint16 = { "int32", { 0, 7, 65535 } },
      uint32 = { "int64", { 0, 7, 4294967295 } },
      uint64 = { "int64", { 0, 7, math.maxinteger } },
      weight = { "float32", { { 0.5, -2 } } },
    }, tensors)
    assert.same({ format = "pt" }, metadata)
  end)

  it("is refused if it does not match its folder", function()
    local folder <close> = process.folder()
    lk.save(folder.path .. "/a", { x = lk.ones({}) })
    for message, index in pairs({
      ["/b is missing"] = '{"weight_map": {"x": "a", "y": "b"}}',
      ["it puts tensor 'y' in a, which has no such tensor"] = '{"weight_map": {"x": "a", "y": "a"}}',
      ["outside its folder"] = '{"weight_map": {"x": "../a"}}',
      ["it has no weight_map"] = '{"n_layer": 12}',
      ["not valid JSON"] = '{"weight_map": ',
    }) do
      expect.raises(function() lk.load(folder.write("index.json", index)) end, "index.json", message)
    end
  end)
end)

describe("a tied weight", function()
  it("loads from either of its names, but not from two that differ", function()
    local model = lk.nn.Sequential(lk.nn.Embedding(2, 1), lk.nn.Linear(1, 2, { bias = false }))
    model[2].weight = model[1].weight
    for value, name in ipairs({ "0.weight", "1.weight" }) do
      assert.same({}, model:load_state_dict({ [name] = lk.full({ 2, 1 }, value) }).missing_keys)
      assert.same({ { value }, { value } }, model[2].weight:tolist())
    end
    expect.raises(function() model:load_state_dict({}) end, "missing 0.weight, 1.weight")
    expect.raises(function()
      model:load_state_dict({ ["0.weight"] = lk.zeros({ 2, 1 }), ["1.weight"] = lk.ones({ 2, 1 }) })
    end, "0.weight and 1.weight differ, but are one tied tensor")
    assert.same({ { 2 }, { 2 } }, model[1].weight:tolist())
  end)
end)

describe("JSON as Python writes it", function()
  it("may hold infinities, NaN and long integers, which stay in their places", function()
    local value = json.decode('{"z": [1, Infinity, "NaN \\" 7", -Infinity], "a": {"n": NaN, "x": 2.5e0}, '
      .. '"model_max_length": 1000000000000000019884624838656, "b": -9223372036854775808}')
    assert.same({ 1, math.huge, 'NaN " 7', -math.huge }, value.z)
    assert.is_true(value.a.n ~= value.a.n)
    assert.same({ 2.5, 1e30, "integer" }, { value.a.x, value.model_max_length, math.type(value.b) })
    for _, text in ipairs({ "[Infinit]", "[nan]", "[-NaN]", "{NaN: 1}", "[0" .. ("1"):rep(30) .. "]", "[1e999]" }) do
      expect.raises(function() json.decode(text) end, "at line 1")
    end
  end)
end)

describe("a gzipped file", function()
  it("reads as its text, and as an error when it is cut short", function()
    local folder <close> = process.folder()
    local text = ("1,7,3\n"):rep(20000)
    local path = folder.write("table.csv", text)
    assert(os.execute(("gzip '%s'"):format(path)))
    assert.equal(text, lk.data.read_text(path .. ".gz"))
    assert.same({ 20000, 3 }, lk.data.read_csv(path .. ".gz").shape)
    local short = folder.write("short.gz", process.read_file(path .. ".gz"):sub(1, -5))
    expect.raises(function() lk.data.read_text(short) end, "short.gz", "its gzip data is truncated")
    expect.raises(function() lk.data.read_text(folder.write("text.bz2", "BZh91AY&SY")) end, "bzip2; unpack it")
    for _, format in ipairs({ "gnu", "posix" }) do
      process.run({ "tar", "--format", format, "-czf", path .. ".tgz", "-C", folder.path, "text.bz2" })
      expect.raises(function() lk.data.read_text(path .. ".tgz") end, "a tar archive; unpack it")
    end
  end)
end)
