-- How lk.save treats the file that is already there.
local expect = require("support.expect")
local job = require("support.job")
local process = require("support.process")
local lk = require("lockstep")

local function shell(folder, command)
  return process.run({ "sh", "-c", command, process.lockstep }, { cwd = folder.path })
end

describe("lk.save", function()
  --- A limit on file sizes fails a write part of the way through, as a full disk does.
  local function save_past_limit(folder)
    lk.save(folder.path .. "/model", { w = lk.ones({ 2 }) })
    local script = [[local lk = require "lockstep" lk.save("model", { w = lk.zeros({ 1 << 20 }) })]]
    folder.write("save.lua", script)
    local result = shell(folder, 'ulimit -f 1024; exec "$0" save.lua')
    expect.equal({ 1, 1 }, lk.load(folder.path .. "/model").w)
    return result
  end

  it("leaves the old file, and nothing else, when a write fails", function()
    local folder <close> = process.folder()
    expect.contains(save_past_limit(folder).stderr, "cannot write model: File too large")
    assert.equal("model\nsave.lua\n", shell(folder, "ls -A").output)
  end)

  it("lets ranks save to one path at once, while they read it", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/model"
    job.on_ranks(4, function(rank)
      for _ = 1, 10 do
        lk.save(path, { w = lk.full({ 20000 * (rank + 1) }, rank) })
        local w = lk.load(path).w
        assert.is_true(w:eq(#w // 20000 - 1):all())
      end
    end)
    assert.equal("model\n", shell(folder, "ls -A").output)
  end)

  it("keeps a file's permissions, and gives a new one the usual ones", function()
    local folder <close> = process.folder()
    folder.write("save.lua", [[local lk = require "lockstep" lk.save("old", {}) lk.save("new", {})]])
    local result = shell(folder, 'umask 027; touch old; chmod 600 old; "$0" save.lua; stat -c %a old new')
    assert.equal("600\n640\n", result.output)
  end)

  it("writes through symbolic links, even to a file that is not there yet", function()
    local folder <close> = process.folder()
    shell(folder, "mkdir runs; ln -s runs/best latest; ln -s 7 runs/best; ln -s loop loop")
    for value = 1, 2 do
      lk.save(folder.path .. "/latest", { w = lk.tensor(value) })
      expect.equal(value, lk.load(folder.path .. "/runs/7").w)
    end
    expect.raises(function() lk.save(folder.path .. "/loop", {}) end, "/loop: Too many levels")
  end)

  it("takes the longest name that a file can have", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/" .. ("n"):rep(255)
    lk.save(path, { w = lk.tensor(1) })
    expect.equal(1, lk.load(path).w)
    expect.raises(function() lk.save(path .. "n", {}) end, "too long")
    expect.raises(function() lk.save(path:rep(20), {}) end, "too long")
    assert.equal("1\n", shell(folder, "ls -A | wc -l").output)
  end)

  it("replaces nothing but a regular file", function()
    local folder <close> = process.folder()
    shell(folder, "mkfifo pipe")
    expect.raises(function() lk.save(folder.path .. "/pipe", {}) end, "/pipe: it is not a regular file")
    expect.raises(function() lk.save(folder.path, {}) end, folder.path .. ": it is a directory")
    expect.raises(function() lk.save(folder.path .. "/absent/model", {}) end, "/absent/: No such file")
    assert.equal("pipe|\n", shell(folder, "ls -AF").output)
  end)
end)
