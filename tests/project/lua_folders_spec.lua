-- The order of the folders in lua/bind and in the shell, read from their sources.
local dir = require("pl.dir")
local process = require("support.process")

--- Lists each use, by a file under `root`, of a folder that `is_allowed` refuses. The top of `root` is the folder "".
local function faults_in(root, pattern, is_allowed)
  local faults, count = {}, 0
  for _, file in ipairs(dir.getallfiles(root)) do
    local from = file:sub(#root + 2):match("^(%w+)/") or ""
    for to in process.read_file(file):gmatch(pattern) do
      count = count + 1
      faults[#faults + 1] = not is_allowed(from, to, file) and ("%s uses %s"):format(file, to) or nil
    end
  end
  assert.is_true(count > 20)
  return faults
end

describe("lua/bind/", function()
  it("lets a folder include only itself and those before it", function()
    local height = { [""] = 0, tensor = 1, dist = 2, tools = 3 }
    assert.same({}, faults_in("lua/bind", '#include "bind/(%w+)/', function(from, to, file)
      return file == "lua/bind/module.c" or height[to] <= height[from]
    end))
  end)
end)

describe("lua/lockstep/shell/", function()
  it("keeps the client and the agent from requiring each other, since they run in different processes", function()
    assert.same({}, faults_in("lua/lockstep/shell", 'require%("lockstep%.shell%.(%w+)%.', function(from, to)
      return from == to
    end))
  end)
end)
