local crowd = require("hosts.crowd")
local expect = require("support.expect")
local lk = require("lockstep")
local process = require("support.process")

local dist = lk.dist

-- Each opens two handles on one new store, and gives Lua source that opens another.
local KINDS = {
  FileStore = function(folder)
    local path = folder.path .. "/store"
    return dist.FileStore(path), dist.FileStore(path), ("dist.FileStore(%q)"):format(path)
  end,
  TCPStore = function()
    local master = dist.TCPStore("127.0.0.1", 0, { is_master = true })
    return master, dist.TCPStore("127.0.0.1", master.port), ("dist.TCPStore('127.0.0.1', %d)"):format(master.port)
  end,
}

for kind, open in pairs(KINDS) do
  describe("dist." .. kind, function()
    it("has PyTorch's methods", function()
      local folder <close> = process.folder()
      local one, other = open(folder)
      one:set("key", "a\0b")
      one:set("", "")
      assert.same({ "a\0b", "" }, { other:get("key"), other:get("") })
      assert.same({ 5, 3, "3" }, { one:add("count", 5), other:add("count", -2), one:get("count") })
      assert.equal("old", one:compare_set("absent", "old", "new"))
      assert.equal("first", one:compare_set("claim", "", "first"))
      assert.equal("first", other:compare_set("claim", "", "second"))
      assert.equal("third", other:compare_set("claim", "first", "third"))
      assert.same({ true, false }, { one:check({ "key", "count" }), one:check({ "key", "absent" }) })
      assert.same({ true, false, 3 }, { other:delete_key("key"), one:delete_key("key"), one:num_keys() })
      one:wait({ "count", "claim" })
      local large = ("x"):rep(3 << 20)
      one:set("large", large)
      assert(other:get("large") == large)
    end)

    it("names what is wrong, and goes on working", function()
      local folder <close> = process.folder()
      local one, other = open(folder)
      one:set("word", "ten")
      one:add("count", math.maxinteger)
      one:set_timeout(0.02)
      expect.raises(function() one:get("absent") end, "get: timeout", "'absent'", "0.02 s")
      expect.raises(function() other:wait({ "word", "absent" }, 0.01) end, "wait: timeout", "'absent'")
      expect.raises(function() one:add("word", 1) end, "'word' is not an integer")
      expect.raises(function() one:add("count", 1) end, "overflow")
      expect.raises(function() one:set("word", 1) end, "the value must be a string")
      expect.raises(function() one:set("word", ("x"):rep(9 << 20)) end, "a value may have")
      expect.raises(function() one.get("word", "word") end, "colon")
      assert.same({ "ten", math.maxinteger }, { other:get("word"), other:add("count", 0) })
    end)

    it("loses no addition when processes add at once", function()
      local folder <close> = process.folder()
      local one, _, opening = open(folder)
      local script = folder.write("add.lua", crowd.PRELUDE .. "local store = " .. opening .. [[
        store:add("ready", 1)
        while store:add("ready", 0) < 3 do lk.sleep(0.001) end
        for _ = 1, 200 do store:add("count", 1) end
      ]])
      local member = { process.lockstep, script }
      crowd.succeed(crowd.run({ member, member, member }))
      assert.equal("600", one:get("count"))
    end)
  end)
end

describe("a store's file", function()
  it("is left alone if it is something else", function()
    local folder <close> = process.folder()
    local path = folder.write("notes", "my notes")
    expect.raises(function() dist.FileStore(path) end, path, "no store wrote")
    assert.equal("my notes", process.read_file(path))
    expect.raises(function() dist.FileStore(folder.path) end, folder.path, "directory")
    expect.raises(function() dist.FileStore("/dev/null") end, "not a regular file")
    expect.raises(function() dist.FileStore(folder.path .. "/no/such") end, "/no/such", "No such file")
  end)

  it("that is damaged anywhere is an error or a store, and never a crash", function()
    local folder <close> = process.folder()
    local store = dist.FileStore(folder.path .. "/whole")
    store:set("key", "value")
    store:add("count", 7)
    local whole, refused = process.read_file(store.path), 0
    for position = 1, #whole do
      local changed = whole:sub(1, position - 1) .. "\xff" .. whole:sub(position + 1)
      for _, damaged in ipairs({ changed, whole:sub(1, position) }) do
        local path = folder.write("damaged", damaged)
        local opened, problem = pcall(dist.FileStore, path)
        if not opened then
          expect.contains(problem, path, "remove it")
          refused = refused + 1
        end
        os.remove(path)
      end
    end
    assert(refused > #whole)
  end)
end)

describe("a TCP store", function()
  it("names a busy port, and frees its own", function()
    local master = dist.TCPStore("127.0.0.1", 0, nil, true)
    local port = master.port
    expect.raises(function() dist.TCPStore("127.0.0.1", port, 2, true) end, ("port %d is busy"):format(port))
    assert.equal(0, master:num_keys())
    port = crowd.free_port()
    assert.equal(port, dist.TCPStore("127.0.0.1", port, { is_master = true }).port)
  end)

  it("that never starts is a timeout", function()
    local port = crowd.free_port()
    expect.raises(function() dist.TCPStore("127.0.0.1", port, { timeout = 0.05 }) end, "timeout", "127.0.0.1:" .. port)
    expect.raises(function() dist.TCPStore("127.0.0.1", port, { is_mister = true }) end, "is_master")
  end)
end)
