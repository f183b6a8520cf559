local expect = require("support.expect")
local json = require("lockstep.json")
local process = require("support.process")

describe("json", function()
  it("decodes every kind of value", function()
    local value = json.decode([[{"a": [1, 2.0, null, false], "\u0120\ud83d\ude00": "x\u0000\n", "e": {}}]])
    assert.same({ a = { 1, 2, json.null, false }, ["Ġ😀"] = "x\0\n", e = {} }, value)
    assert.same({ "integer", "float" }, { math.type(value.a[1]), math.type(value.a[2]) })
    assert.is_false(json.decode("false"))
  end)

  it("encodes on one line, with sorted keys and short floats", function()
    local value = { b = { 0.1, 1.0, 1e300, -0.0, math.mininteger }, a = '"é\1\\', c = json.null, d = {} }
    assert.equal([[{"a":"\"é\u0001\\","b":[0.1,1.0,1e+300,-0.0,-9223372036854775808],"c":null,"d":[]}]],
      json.encode(value))
  end)

  it("reads back every finite float", function()
    math.randomseed(1)
    for _ = 1, 2000 do
      local bits = ("i8"):pack(math.random(0) & ~(1 << math.random(52, 62)))
      assert.equal(bits, ("d"):pack(json.decode(json.encode((("d"):unpack(bits))))))
    end
  end)

  it("refuses what JSON cannot hold", function()
    local cycle = {}
    cycle[1] = cycle
    for _, value in ipairs({ 0 / 0, math.huge, print, "\xff", { 1, x = 2 }, { [2] = 1 }, cycle }) do
      expect.raises(function()
        json.encode(value)
      end, "json.encode: ")
    end
  end)

  it("says where a text or a file is wrong", function()
    for _, text in ipairs({ "", "[1,]", '{"a": 1, "a": 2}', "1 2", '"\xff"', ("["):rep(100000), "1e999" }) do
      expect.raises(function()
        json.decode(text)
      end, "json.decode: ", "at line 1")
    end
    local folder <close> = process.folder()
    assert.same({ 1 }, json.read(folder.write("marked", "\xEF\xBB\xBF[1]")))
    local bad = folder.write("bad", "[\n?")
    for path, message in pairs({ [bad] = "line 2", nowhere = "No such", tests = "directory" }) do
      expect.raises(function()
        json.read(path)
      end, path, message)
    end
  end)
end)
