-- Gives the readers damaged files. Each must return, or raise an error of its own that names the file.
-- LOCKSTEP_FUZZ_SEED and LOCKSTEP_FUZZ_FILES vary the search.
local core = require("lockstep.core")
local json = require("lockstep.json")
local process = require("support.process")
local lk = require("lockstep")

local SEED = math.tointeger(os.getenv("LOCKSTEP_FUZZ_SEED")) or 1
local FILES = math.tointeger(os.getenv("LOCKSTEP_FUZZ_FILES")) or 1000

local PIECES = {
  "\0", "\xff", "\xff\xfe", "\n", "\r", "\t", " ", ",", ";", ".", '"', "'", "(", ")", "[", "{", "}", "-", "e", "%", "#",
  "0", "1", "000", "4294967296", "9223372036854775807", "nan", "NA", "True", ">", "sep=",
}

local function pick(list)
  return list[math.random(#list)]
end

local function mutated(bytes)
  for _ = 1, math.random(3) do
    local at, piece = math.random(#bytes + 1), pick({ pick(PIECES), pick(PIECES), string.char(math.random(0, 255)) })
    local head = bytes:sub(1, at - 1)
    bytes = pick({
      head .. piece .. bytes:sub(at + #piece), -- lengths in a header stay right
      head .. piece .. bytes:sub(at + #piece),
      head .. piece .. bytes:sub(at),
      head .. bytes:sub(math.random(#bytes + 1)),
    })
  end
  return bytes
end

local function fixtures(...)
  local samples = {}
  for i, name in ipairs({ ... }) do
    samples[i] = process.read_file("tests/io/fixtures/" .. name)
  end
  return samples
end

local READERS = {
  npy = {
    samples = fixtures("npy/bool.npy", "npy/empty.npy", "npy/version-2-fortran.npy", "npy/fortran-big-endian.npy"),
    read = function(path)
      core.to_bytes(lk.data.read_npy(path))
    end,
  },
  npz = {
    samples = fixtures("npy/plain.npz", "npy/compressed.npz", "npy/zip64.npz"),
    read = lk.data.read_npz,
  },
  safetensors = {
    samples = fixtures("reference.safetensors", "shards/model-00001-of-00002.safetensors"),
    read = function(path)
      for _, tensor in pairs(lk.load(path)) do
        core.to_bytes(tensor)
      end
    end,
  },
  tokens = {
    samples = { ("<I4I4I4"):pack(20240520, 1, 2) .. ("\0"):rep(1016), "12345678", fixtures("npy/tokens.npy")[1] },
    read = function(path)
      local tokens <close> = lk.data.TokenFile(path, { dtype = pick({ "uint16", "uint32", false }) or nil })
      tokens:read(1, #tokens)
    end,
  },
  csv = {
    samples = {
      'Title;;\r\na;"b ""c""";d\r\n1,5;"2";1.234,5\r\n;;\r\n4;5;6', "x,y\n1,2\n3.5,4e2\n", "1 2\n3 4", "1\n2",
    },
    read = function(path)
      lk.data.read_csv(path, {
        header = pick({ true, 2, false, false, false, false }) or nil,
        missing = pick({ 0, 0 / 0, false }) or nil,
        dtype = pick({ "float32", "float32", "int64", "uint8" }),
        return_header = pick({ true, false }),
      })
    end,
  },
  json = { samples = { '{"a": [1, 2.5e3, null, NaN, true], "b": {"\\u00e9": "x\\n"}}' }, read = json.read },
}

describe("a damaged file", function()
  for format, reader in pairs(READERS) do
    it("cannot crash or confuse the reader of " .. format, function()
      local folder <close> = process.folder()
      local accepted = 0
      math.randomseed(SEED)
      for _ = 1, FILES do
        local bytes = mutated(pick(reader.samples))
        local path = folder.write("fuzzed", bytes)
        local ok, message = pcall(reader.read, path)
        assert(ok or message:find(path, 1, true), ("%s\nfor the file %q"):format(message, bytes))
        accepted = accepted + (ok and 1 or 0)
      end
      assert.is_true(accepted > 0 and accepted < FILES)
    end)
  end
end)
