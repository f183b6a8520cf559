local expect = require("support.expect")
local process = require("support.process")
local lk = require("lockstep")
local TokenFile = lk.data.TokenFile

local function starts(...)
  return lk.tensor({ ... }, { dtype = "int64" })
end

local function llmc(magic, count, data)
  return ("<I4I4I4"):pack(magic, 1, count) .. ("\0"):rep(1012) .. data
end

describe("a TokenFile", function()
  it("gives runs and windows of unsigned ids", function()
    local folder <close> = process.folder()
    for dtype, bytes in pairs({ uint16 = 2, uint32 = 4 }) do
      local most = (1 << 8 * bytes) - 1
      local path = folder.write(dtype, ("<I" .. bytes):rep(4):pack(5, most, 258, 0))
      local tokens <close> = TokenFile(path, { dtype = dtype })
      assert.same({ 4, "int64" }, { #tokens, tokens:read(1, 0).dtype })
      expect.equal({ 5, most, 258, 0 }, tokens:read(1, 4))
      expect.equal({ 258 }, tokens:read(-2, 1))
      expect.equal({ { 258, 0 }, { 5, most } }, tokens:windows(starts(2, 0), 2))
    end
    assert.equal(0, #TokenFile(folder.write("empty", ""), { dtype = "uint16" }))
  end)

  it("passes over the header of NumPy or of llm.c", function()
    local folder <close> = process.folder()
    expect.equal({ 1, 50256, 65535 }, TokenFile("tests/io/fixtures/npy/tokens.npy"):read(1, 3))
    expect.equal({ 1, 2 }, TokenFile(folder.write("narrow", llmc(20240520, 2, "\1\0\2\0"))):read(1, 2))
    expect.equal({ 0x20001 }, TokenFile(folder.write("wide", llmc(20240801, 1, "\1\0\2\0"))):read(1, 1))
  end)

  it("may hold integers of any width, signed or not", function()
    local folder <close> = process.folder()
    for _, dtype in ipairs({ "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64" }) do
      local path = ("tests/io/fixtures/npy/limits-%s.npy"):format(dtype)
      local expected, bare = lk.data.read_npy(path):tolist(), folder.write(dtype, process.read_file(path):sub(129))
      assert.same(expected, TokenFile(path):read(1, 3):tolist())
      assert.same(expected, TokenFile(bare, { dtype = dtype }):read(1, 3):tolist())
    end
    expect.raises(function() TokenFile("tests/io/fixtures/npy/too-large.npy"):read(1, 1) end, "too large for int64")
  end)

  it("may be larger than memory", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/sparse"
    local file = assert(io.open(path, "wb"))
    assert(file:seek("set", 1 << 39) and file:write("\7\0") and file:close())
    local tokens <close> = TokenFile(path, { dtype = "uint16" })
    expect.equal({ { 0, 0 }, { 0, 7 } }, tokens:windows(starts(1 << 33, #tokens - 2), 2))
  end)

  it("raises, and stays refused, once the file is truncated", function()
    local folder <close> = process.folder()
    for _, kept in ipairs({ 0, 199990 }) do -- the second leaves the last page, so there is no signal
      local path = folder.write("tokens", ("\1\0"):rep(100000))
      local tokens <close> = TokenFile(path, { dtype = "uint16" })
      local function read_all()
        return tokens:read(1, #tokens)
      end
      assert.equal(100000, read_all():sum():item())
      folder.write("tokens", ("\1"):rep(kept))
      expect.raises(read_all, path, "truncated from 200000 bytes to " .. kept)
      folder.write("tokens", ("\1\0"):rep(100000))
      expect.raises(read_all, "open it again")
    end
  end)

  it("names what is wrong with a file or a request", function()
    local folder <close> = process.folder()
    local path = folder.write("tokens", "123456")
    local tokens, closed = TokenFile(path, { dtype = "uint16" }), TokenFile(path, { dtype = "uint16" })
    closed:close()
    for message, call in pairs({
      ["give dtype"] = { TokenFile, path },
      ["not a whole number of uint32"] = { TokenFile, path, { dtype = "uint32" } },
      ["says uint16, not uint32"] = { TokenFile, "tests/io/fixtures/npy/tokens.npy", { dtype = "uint32" } },
      ["is 'f4' of shape [2, 3]"] = { TokenFile, "tests/io/fixtures/npy/float32.npy" },
      ["counts 3 tokens"] = { TokenFile, folder.write("short", llmc(20240520, 3, "1234")) },
      ["it is gzipped"] = { TokenFile, folder.write("packed", "\x1f\x8b\8\0\0\0"), { dtype = "uint16" } },
      ["a directory"] = { TokenFile, "tests" },
      ["count from 1"] = { tokens.read, tokens, 0, 1 },
      ["2 tokens from offset 2 do not fit in the 3"] = { tokens.read, tokens, 3, 2 },
      ["from offset -1"] = { tokens.windows, tokens, starts(-1), 1 },
      ["must be int64 or int32"] = { tokens.windows, tokens, lk.zeros({ 1 }), 1 },
      ["has been closed"] = { closed.read, closed, 1, 1 },
    }) do
      expect.raises(function()
        call[1](table.unpack(call, 2))
      end, message)
    end
  end)
end)
