-- The runtime's structure, read from its sources.
local dir = require("pl.dir")
local process = require("support.process")

-- A folder of core/ includes only itself and the layers on earlier lines.
local LAYERS = {
  { "base" },
  { "device", "net" },
  { "tensor" },
  { "autograd" },
  { "ops" },
  { "optim", "io", "store" },
  { "comm" },
  { "ddp", "shell" },
  { "launch" },
  { "backends" },
}

-- These report to the caller instead: the runtime lives inside other people's processes.
local FORBIDDEN_CALLS = { "exit", "quick_exit", "abort", "assert", "longjmp", "siglongjmp", "_longjmp" }

local SOURCE_EXTENSIONS = { c = true, h = true, def = true, cu = true, cuh = true, cpp = true, hpp = true }

local height = {}
for index, peers in ipairs(LAYERS) do
  for _, layer in ipairs(peers) do
    height[layer] = index
  end
end

--- Why a file in core/ may not include the header, if it may not. Both are named from core/.
local function include_fault(path, header, quoted)
  local from, to = path:match("^([^/]+)/"), header:match("^([^/]+)/")
  if header:match("%f[%w]lua%.hp?p?$") or header:match("lauxlib%.h$") or header:match("lualib%.h$") then
    return "core/ knows nothing of Lua"
  elseif not from or not (quoted or height[to] or header == "lockstep.h") then
    return nil -- the top of core/ sees every layer, and every layer sees the system
  elseif not height[to] or header:find("..", 1, true) then
    return "name a header from core/, starting with its layer"
  elseif to ~= from and height[to] >= height[from] then
    return ("%s/ is not below %s/"):format(to, from)
  end
end

--- The text without its comments and literals, which may well say "exit (status 1)".
local function code_of(text)
  local pieces, position = {}, 1
  while true do
    local start = text:find("[\"']", position) or #text + 1
    start = math.min(start, text:find("/[*/]", position) or start)
    pieces[#pieces + 1] = text:sub(position, start - 1)
    if start > #text then
      return table.concat(pieces, " ")
    end
    local opening = text:match("^/?.", start)
    local closing = ({ ["/*"] = "%*/", ["//"] = "\n" })[opening] or opening
    position = select(2, text:find(closing, start + #opening)) or #text
    position = position + 1
  end
end

local function faults_of(path, text)
  local layer = path:match("^([^/]+)/")
  if layer and not height[layer] then
    return { ("%s: %s/ has no place in the order of layers"):format(path, layer) }
  end
  local faults = {}
  for opening, header in ("\n" .. text):gmatch("\n%s*#%s*include%s*([<\"])([^>\"]+)") do
    local fault = include_fault(path, header, opening == '"')
    faults[#faults + 1] = fault and ("%s includes %s: %s"):format(path, header, fault)
  end
  local code = code_of((text:gsub("\\.", "")))
  for _, name in ipairs(FORBIDDEN_CALLS) do
    -- A member of that name, as in transport->abort(), is another function.
    if (" " .. code):find("[^%w_.>]" .. name .. "%s*%(") then
      faults[#faults + 1] = ("%s calls %s"):format(path, name)
    end
  end
  return faults
end

describe("core/", function()
  it("keeps its layers in order, knows nothing of Lua, and leaves control with its caller", function()
    local faults, layers_seen = {}, {}
    for _, file in ipairs(dir.getallfiles("core")) do
      local path = file:match("^core/(.*)")
      if SOURCE_EXTENSIONS[path:match("%.(%w+)$")] then
        layers_seen[path:match("^[^/]*")] = true
        local found = faults_of(path, process.read_file(file))
        table.move(found, 1, #found, #faults + 1, faults)
      end
    end
    assert.equal("", table.concat(faults, "\n"))
    for layer in pairs(height) do
      assert(layers_seen[layer], "no source was read in " .. layer)
    end
  end)
end)

describe("lua/lockstep/", function()
  it("keeps the library from requiring the tools that are built on it", function()
    local is_tool, faults, count = { cli = true, repro = true, shell = true, testing = true }, {}, 0
    for _, file in ipairs(dir.getallfiles("lua/lockstep")) do
      local part = file:match("^lua/lockstep/([%w_]+)")
      for used in process.read_file(file):gmatch('require%("lockstep%.([%w_]+)') do
        count = count + 1
        -- init.lua offers lk.breakpoint, lk.repro and lk.session.
        local is_allowed = is_tool[part] or part == "init" and used ~= "cli"
        faults[#faults + 1] = is_tool[used] and not is_allowed and file .. " requires " .. used or nil
      end
    end
    assert.same({}, faults)
    assert.is_true(count > 100)
  end)
end)

describe("the check of core/", function()
  for _, case in ipairs({
    { "tensor/a.c", '#include "ops/op.h"', "ops/ is not below tensor/" },
    { "tensor/a.c", "#include <ops/op.h>", "ops/ is not below tensor/" },
    { "optim/a.c", '#include "io/idx.h"', "io/ is not below optim/" },
    { "io/a.c", '#include "optim/optimizer.h"', "optim/ is not below io/" },
    { "ops/a.c", '#include "lockstep.h"', "starting with its layer" },
    { "ops/a.c", '#include "base/../comm/job.h"', "starting with its layer" },
    { "init.c", "#include <lua5.4/lua.h>", "nothing of Lua" },
    { "extras/a.c", "", "no place in the order" },
    { "base/a.c", 'puts("\\""); exit(1);', "calls exit" },
    { "base/a.c", "/* it's over */ abort ();", "calls abort" },
    { "base/a.c", "longjmp(back, 1);", "calls longjmp" },
  }) do
    local path, text, fault = table.unpack(case)
    it(("refuses `%s` in %s"):format(text, path), function()
      assert.matches(fault, table.concat(faults_of(path, text)), 1, true)
    end)
  end

  it("accepts lower layers, the system's headers, and words that are not calls", function()
    local text = '#include "base/text.h"\n#include <sys/mman.h>\n/* exit(1) */ on_exit("exit(1)"); group->abort();'
    assert.same({}, faults_of("ops/a.c", text))
  end)
end)
