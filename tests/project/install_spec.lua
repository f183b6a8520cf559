-- scripts/check-full.sh trains the demo from each kind of installation, with the checkout out of reach.
local expect = require("support.expect")
local installed = require("project.installed")
local process = require("support.process")

local STOCK_SPEC = [[
local lk = require "lockstep"
local testing = require "lockstep.testing"
it("sums", function()
  assert.same({ 3, 3 }, testing.run(2, function(rank) return lk.dist.all_reduce(lk.tensor(rank + 1)):item() end))
end)
it("fails", function()
  testing.run(2, function(rank) assert.equal(0, rank) end)
end)
]]

local NO_GLOBALS = [[
local function contents()
  local found = {}
  for _, library in ipairs({ "_G", "string", "table", "math", "os", "io", "coroutine", "debug", "package" }) do
    for name, value in next, _G[library] do found[library .. "." .. name] = value end
  end
  return found
end
local before = contents()
local lk = require "lockstep"
require "lockstep.testing"
local model = lk.nn.DDP(lk.nn.Linear(2, 1))
local opt = lk.optim.SGD(model:parameters(), { lr = 0.25 })
for _ = 1, 40 do
  lk.nn.functional.mse_loss(model(lk.ones{ 1, 2 }), lk.full({ 1, 1 }, 5)):backward()
  opt:step()
  opt:zero_grad()
end
assert(lk.data and lk.autograd and lk.console)
for name, value in next, contents() do assert(before[name] == value, name .. " was set") end
print(("%.2f"):format(model(lk.ones{ 1, 2 }):item()))
]]

describe("an installation, staged under DESTDIR and then moved to a path with spaces,", function()
  local folder, prefix, program

  setup(function()
    folder = process.folder()
    prefix = folder.path .. "/moved with spaces"
    program = prefix .. "/bin/lockstep"
    installed.under("/opt/lockstep", { DESTDIR = folder.path .. "/stage" })
    assert(os.rename(folder.path .. "/stage/opt/lockstep", prefix))
  end)

  teardown(function()
    local _ <close> = folder
  end)

  local function run(words, options)
    options = options or {}
    options.cwd = folder.path
    return process.run(words, options)
  end

  it("runs ranks that load nothing from the checkout or the build, even through a link to the program", function()
    run({ "ln", "-s", program, "link" })
    local result = run({ "./link", "run", "-n", 2, "--device", "cpu", folder.write("where.lua", [[
      local lk = require "lockstep"
      lk.dist.barrier()
      print(package.searchpath("lockstep.dist", package.path))
      print(io.open("/proc/self/maps"):read("a"))
    ]]) })
    assert.equal(0, result.status, result.stderr)
    expect.contains(result.stdout, prefix .. "/lib/liblockstep-runtime.so",
      prefix .. "/share/lua/5.4/lockstep/dist/init.lua")
    assert.is_nil(result.stdout:find(installed.build .. "/", 1, true))
    assert.equal("lib/liblockstep.so -> liblockstep.so.1\n",
      run({ "find", prefix, "-type", "l", "-printf", "%P -> %l\n" }).output)
  end)

  it("opens the shell, and lists and runs reproductions", function()
    assert.equal("[0-1] 2\n", run({ program, "shell", "-n", 2, "--device", "cpu" }, { input = "world\n" }).output)
    assert.equal(process.run({ process.lockstep, "repro" }).output, run({ program, "repro" }).output)
    expect.contains(run({ program, "repro", "f1" }).output, "\nReproduced.")
  end)

  it("holds the training scripts, the annotations and the C API", function()
    expect.contains(run({ program, prefix .. "/share/lockstep/scripts/train/gpt.lua", "--help" }).stdout, "Usage: gpt")
    expect.contains(process.read_file(prefix .. "/share/lockstep/annotations/ops.lua"), "function TensorOps.softmax(")
    expect.contains(process.read_file(prefix .. "/share/lockstep/annotations/core.lua"), "---@class lk.Core")
    expect.contains(process.read_file(prefix .. "/share/lua/5.4/lockstep/help/tensor_methods.lua"), "@class lk.Tensor")
    local compiled = run({ "sh", "-c", [[eval cc -fsyntax-only '"$0"' "$(pkg-config --cflags lockstep)"]],
      prefix .. "/share/lockstep/examples/train.c" }, { env = { PKG_CONFIG_PATH = prefix .. "/lib/pkgconfig" } })
    assert.same({ 0, "" }, { compiled.status, compiled.output })
  end)

  it("never searches the current folder for a library", function()
    local sections = run({ "sh", "-c", 'find "$0" -name "*.so" -o -path "*/bin/*" | xargs -d "\n" readelf -d', prefix })
    expect.contains(sections.stdout, "$ORIGIN/../../..")
    for search_path in sections.stdout:gmatch("path: %[(.-)%]") do
      assert.no.matches(":[^/$]", ":" .. search_path .. ":/")
    end
  end)

  it("says why it cannot run from a path that Lua cannot search", function()
    run({ "sh", "-c", 'mkdir -p "why?/bin" && cp "$0" "why?/bin"', program })
    local result = run({ "why?/bin/lockstep", "--version" })
    assert.equal(1, result.status)
    expect.contains(result.stderr, "holds ';' or '?'")
  end)

  describe("under the stock interpreter", function()
    if process.is_sanitized then
      return pending("loads (it would need the same sanitizer)")
    end

    local function stock(...)
      return run({ "lua5.4", ... }, {
        env = {
          LUA_PATH_5_4 = ("%s/share/lua/5.4/?.lua;%s/share/lua/5.4/?/init.lua;%s")
            :format(prefix, prefix, os.getenv("LUA_PATH_5_4") or ";"),
          LUA_CPATH_5_4 = prefix .. "/lib/lua/5.4/?.so;;",
        },
      })
    end

    it("trains, and sets no globals", function()
      assert.equal("5.00\n", stock(folder.write("globals.lua", NO_GLOBALS)).output)
    end)

    it("tests several ranks under busted, which loads the library again for each file", function()
      local runner = folder.write("runner.lua", 'require("busted.runner")({ standalone = false })')
      local result = stock(runner, folder.write("a_spec.lua", STOCK_SPEC), folder.write("b_spec.lua", STOCK_SPEC))
      expect.contains(result.stdout, "2 successes", "rank 1 failed: ", "a_spec.lua:7: ", "b_spec.lua:7: ")
    end)
  end)
end)
