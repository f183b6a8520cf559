local expect = require("support.expect")
local process = require("support.process")
local target = require("support.target")
local lk = require("lockstep")

local function fixture(name)
  return ("tests/io/fixtures/npy/%s.npy"):format(name)
end

local function npy(header, data)
  return "\x93NUMPY\1\0" .. ("<s2"):pack(header) .. (data or "")
end

local function described(descr, shape, data)
  return npy(("{'descr': %s, 'fortran_order': False, 'shape': %s}"):format(descr, shape), data)
end

describe(".npy files", function()
  it("are read as NumPy wrote them, and written with the same bytes #device", function()
    local folder <close> = process.folder()
    local tensors = require("io.sample")()
    for _, name in ipairs({ "float64", "float32", "float16", "int64", "int32", "uint8", "bool", "scalar", "empty" }) do
      local found, path = lk.data.read_npy(fixture(name)), folder.path .. "/array"
      assert.same({ tensors[name].dtype, tensors[name].shape }, { found.dtype, found.shape })
      expect.equal(tensors[name], found)
      found = found:to(target.type)
      lk.data.write_npy(path, found:dim() == 2 and found:t():contiguous():t() or found)
      assert.equal(process.read_file(fixture(name)), process.read_file(path))
    end
  end)

  it("may be of a later version, in Fortran order, or big-endian", function()
    for _, name in ipairs({ "version-2-fortran", "version-3-big-endian", "fortran-big-endian" }) do
      local found = lk.data.read_npy(fixture(name))
      expect.equal(lk.arange(0, 24):reshape({ 2, 3, 4 }), found)
      assert.is_true(found:is_contiguous())
    end
  end)

  it("may hold integers that must be widened", function()
    for name, expected in pairs({
      int8 = { "int32", { -128, 7, 127 } },
      int16 = { "int32", { -32768, 7, 32767 } },
      ["big-endian"] = { "int32", { -32768, 7, 32767 } },
      uint16 = { "int32", { 0, 7, 65535 } },
      uint32 = { "int64", { 0, 7, 4294967295 } },
      uint64 = { "int64", { 0, 7, math.maxinteger } },
    }) do
      local found = lk.data.read_npy(fixture("limits-" .. name))
      assert.same(expected, { found.dtype, found:tolist() })
    end
    expect.raises(function() lk.data.read_npy(fixture("too-large")) end, "9223372036854775808, which is too large")
  end)

  it("may come from other writers", function()
    local folder <close> = process.folder()
    local path = folder.write("array", npy('{"shape":(2L,),"fortran_order":False,"descr":"b1"}', "\0\7"))
    expect.equal({ 0, 1 }, lk.data.read_npy(path):to("uint8"))
  end)

  it("are refused with the cause, before any tensor is made", function()
    local folder <close> = process.folder()
    local allocations = lk.memory_stats().allocations
    for message, bytes in pairs({
      ["not an .npy file"] = "a,b\n1,2\n",
      ["an .npz file"] = "PK\3\4",
      ["version 4.0"] = "\x93NUMPY\4\0\0\0\0\0",
      ["header needs 4294967307 bytes"] = "\x93NUMPY\2\0\xff\xff\xff\xff",
      ["truncated: shape [1000000000000] needs 4000000000000 bytes"] = described("'<f4'", "(1000000000000,)"),
      ["more than one array's data"] = described("'<f4'", "()", "12345"),
      ["[999999999999, 999999999999]"] = described("'<f4'", "(999999999999, 999999999999)"),
      ["not a tuple of sizes"] = described("'<f4'", "(-1,)"),
      ["limit of 12 dimensions"] = described("'<f4'", "(" .. ("1,"):rep(13) .. ")"),
      ["dtype 'c8' is not supported"] = described("'<c8'", "()"),
      ["a Git LFS pointer"] = "version https://git-lfs.github.com/spec/v1\n",
      ["pickled"] = described("'|O'", "()"),
      ["named fields"] = described("[('a', '<f4')]", "()"),
      ["a second key 'shape'"] = described("'<f4'", "(), 'shape': ()"),
      ["lacks one of"] = npy("{'shape': ()}"),
    }) do
      expect.raises(function()
        lk.data.read_npy(folder.write("array", bytes))
      end, "cannot read " .. folder.path, message)
    end
    assert.equal(allocations, lk.memory_stats().allocations)
    expect.raises(function()
      lk.data.write_npy(folder.path .. "/array", lk.ones({ 1 }):to("bfloat16"))
    end, "NumPy has no bfloat16")
  end)
end)

describe(".npz files", function()
  local function archive(name)
    return ("tests/io/fixtures/npy/%s.npz"):format(name)
  end

  it("give their arrays by name #device", function()
    for _, name in ipairs({ "plain", "compressed", "zip64" }) do
      for _, read in ipairs({ lk.data.read_npz, lk.data.read_npy, lk.load }) do
        local arrays = read(archive(name))
        expect.equal(lk.arange(0, 24):reshape({ 2, 3, 4 }), arrays.x)
        assert.same({ "float32", { -1, 300 } }, { arrays.x.dtype, arrays["étiquettes"]:tolist() })
      end
    end
    assert.equal(lk.ones({}):to(target.type).device, lk.load(archive("plain"), { device = target.type }).x.device)
    assert.same({ 0, 1, 2 }, lk.data.read_npz(archive("with-text"), { names = { "arr_0" } }).arr_0:tolist())
  end)

  it("are refused with the array and the cause", function()
    local folder <close> = process.folder()
    local plain = process.read_file(archive("plain"))
    for message, call in pairs({
      ["array 'classes': its dtype 'U3' is not supported"] = { archive("with-text") },
      ["it has no array 'y'"] = { archive("plain"), { names = { "y" } } },
      ["array 'x': its data is damaged"] = { folder.write("changed", plain:sub(1, 220) .. "!" .. plain:sub(222)) },
      ["is truncated"] = { folder.write("short", plain:sub(1, 300)) },
      ["not an .npz file: it holds 'x.txt'"] = { folder.write("other", (plain:gsub("x%.npy", "x.txt"))) },
    }) do
      expect.raises(function() lk.data.read_npz(table.unpack(call)) end, call[1], message)
    end
  end)
end)
