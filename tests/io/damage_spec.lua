-- lk.load on files that are damaged, or that are something else.
local expect = require("support.expect")
local process = require("support.process")
local lk = require("lockstep")

local GOOD = process.read_file("tests/io/fixtures/reference.safetensors")

local function file(header, data_bytes)
  return ("<s8"):pack(header) .. ("\0"):rep(data_bytes or 0)
end

local function field(name, dtype, shape, offsets)
  return ('"%s":{"dtype":"%s","shape":%s,"data_offsets":%s}'):format(name, dtype, shape, offsets)
end

local function one(dtype, shape, offsets, data_bytes)
  return file("{" .. field("w", dtype, shape, offsets) .. "}", data_bytes)
end

local function two(first, second, data_bytes)
  return file(("{%s,%s}"):format(field("a", "U8", "[4]", first), field("b", "U8", "[4]", second)), data_bytes)
end

describe("lk.load", function()
  local folder
  setup(function() folder = process.folder() end)
  teardown(function() local _ <close> = folder end)

  local function load(contents)
    os.remove(folder.path .. "/damaged") -- some file systems flush a file that is overwritten
    return lk.load(folder.write("damaged", contents))
  end

  local function refuses(contents, ...)
    expect.raises(function() load(contents) end, "load: cannot read " .. folder.path .. "/damaged: ", ...)
  end

  it("refuses a file cut at any length", function()
    for length = 0, #GOOD - 1 do
      refuses(GOOD:sub(1, length), "truncated")
    end
  end)

  it("refuses data that is not shared out exactly", function()
    refuses(two("[0,4]", "[3,7]", 7), "'a' and 'b' overlap")
    refuses(two("[0,4]", "[0,4]", 4), "'a' and 'b' overlap")
    refuses(two("[0,4]", "[6,10]", 10), "hole of 2 bytes before the data of tensor 'b'")
    refuses(two("[5,9]", "[1,5]", 9), "hole of 1 bytes before the data of tensor 'b'")
    refuses(GOOD .. "xyz", "3 bytes that belong to no tensor")
    refuses(one("F32", "[3]", "[0,8]", 8), "tensor 'w': float32 of shape [3] takes 12 bytes", "[0, 8]")
    refuses(one("F32", "[1]", "[4,0]", 4), "tensor 'w'", "[4, 0]")
  end)

  it("checks every size before it allocates", function()
    local peak = lk.memory_stats().peak
    refuses(one("U8", "[1073741824]", "[0,1073741824]", 4), "truncated: tensor 'w' ends at byte 1073741824")
    refuses(one("F64", "[4294967296,4294967296]", "[0,0]"), "tensor 'w'", "overflows")
    refuses(one("F64", "[0,9223372036854775807]", "[0,0]"), "tensor 'w'", "overflows")
    refuses(one("U8", "[18446744073709551616]", "[0,0]"), "a number that overflows")
    refuses(("<i8"):pack(-1) .. "{}", "header is too large", "18446744073709551615")
    refuses(("<i8"):pack(99999999) .. "{}", "truncated: its header needs 99999999 bytes, but 2 remain")
    assert.equal(peak, lk.memory_stats().peak)
  end)

  it("names a fault in the header", function()
    local w = field("w", "U8", "[0]", "[0,0]")
    refuses(file(("{%s,%s}"):format(w, w)), "gives a name twice", '"w"')
    refuses(file(""), "header is empty")
    refuses(file("[]"), "not a JSON object")
    refuses(file('{"w":'), "not valid JSON")
    refuses(file("{}x"), "not valid JSON", "at byte 11")
    refuses(file('{"\xff":1}'), "not valid JSON")
    refuses(file('{"w":' .. ("["):rep(100000)), "not valid JSON", "depth")
    refuses(file(('{%s,"w\\u0000":1}'):format(w)), "NUL")
    refuses(file('{"w":1}'), "tensor 'w': its description")
    refuses(file('{"w":{}}'), "tensor 'w': its dtype is missing")
    refuses(file('{"__metadata__":[]}'), "metadata is not a JSON object")
    refuses(file('{"__metadata__":{"step":6}}'), "metadata 'step' is not a string")
    refuses(one("F8_E4M3", "[1]", "[0,1]", 1), "tensor 'w': its dtype F8_E4M3 is not supported")
    refuses(one("U8\\u0000", "[1]", "[0,1]", 1), "tensor 'w': its dtype")
    refuses(one("U8", "[" .. ("1,"):rep(12) .. "1]", "[0,1]", 1), "13 dimensions")
    for _, shape in ipairs({ "[-1]", "[1.0]", '["1"]', "1", "null" }) do
      refuses(one("U8", shape, "[0,1]", 1), "tensor 'w': its shape must be")
    end
    for _, offsets in ipairs({ "[-1,0]", "[0]", "[0,1,1]", "[0,1.0]", "{}" }) do
      refuses(one("U8", "[1]", offsets, 1), "tensor 'w': its data_offsets must be")
    end
  end)

  it("recognises files that are given by mistake", function()
    refuses("PK\3\4\0\0\8\8" .. ("\0"):rep(40), "not a safetensors file", "torch.save")
    refuses("\x80\2\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19.", "not a safetensors file", "pickle")
    refuses("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull")
    refuses("<!DOCTYPE html><title>Not found</title>", "web page")
    refuses('{\n  "weight_map": {}\n}', "index")
    refuses("some other text", "not a safetensors file")
  end)

  it("refuses what is not a file, without waiting", function()
    process.run({ "mkfifo", folder.path .. "/pipe" })
    expect.raises(function() lk.load(folder.path .. "/pipe") end, "/pipe: it is not a regular file")
    expect.raises(function() lk.load(folder.path) end, folder.path .. ": it is a directory")
    expect.raises(function() lk.load(folder.path .. "/absent") end, "cannot open", "/absent: No such file")
  end)

  it("accepts what other writers may do", function()
    assert.same({ 1, 2, 3, 4 }, load(two("[4,8]", "[0,4]") .. "\1\2\3\4\5\6\7\8").b:tolist())
    assert.same({}, load(file(' { "__metadata__": null }\n')))
    assert.same({}, load(file("{}" .. (" "):rep(0x0280 - 2)))) -- this length begins as a pickle does
    assert.equal(7, load(file('{"w":{"shape":[],"more":1,"data_offsets":[0,1],"dtype":"U8"}}') .. "\7").w:item())
    assert.equal(2, load(one("BOOL", "[3]", "[0,3]") .. "\0\1\255").w:sum():item())
  end)

  it("frees what it has read when memory runs out", function()
    local path = folder.path .. "/large"
    lk.save(path, { a = lk.zeros({ 1 << 18 }), b = lk.zeros({ 1 << 20 }) })
    collectgarbage()
    local live = lk.memory_stats().live
    finally(function() lk.set_memory_limit() end)
    lk.set_memory_limit(live + (2 << 20))
    expect.raises(function() lk.load(path) end, path, "tensor 'b': cannot allocate")
    assert.equal(live, lk.memory_stats().live)
  end)

  it("loads or refuses a header that is changed at random", function()
    local pieces = { "", "0", "9", "-", "[", "]", "{", "}", '"', ",", "\0", "\\", "1e9", "4294967296", "null" }
    local header, after = ("<s8"):unpack(GOOD)
    local outcomes = { [true] = 0, [false] = 0 }
    math.randomseed(4)
    for _ = 1, 3000 do
      local changed = header
      for _ = 1, math.random(2) do
        local at = math.random(#changed)
        changed = changed:sub(1, at - 1) .. pieces[math.random(#pieces)] .. changed:sub(at + math.random(0, 2))
      end
      local loaded, result = pcall(load, file(changed) .. GOOD:sub(after))
      outcomes[loaded] = outcomes[loaded] + 1
      if loaded then
        for _, tensor in pairs(result) do
          tensor:tolist()
        end
      else
        expect.contains(result, "cannot read " .. folder.path)
      end
    end
    assert.is_true(outcomes[true] > 50 and outcomes[false] > 1000)
  end)
end)
