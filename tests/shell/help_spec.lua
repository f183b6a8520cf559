local check = require("lockstep.check")
local expect = require("support.expect")
local help = require("lockstep.help")
local lk = require("lockstep")
local namespaces = require("lockstep.help.namespaces")
local process = require("support.process")
local usages = require("lockstep.help.usages")

local public = {}
for _, namespace in ipairs(namespaces) do
  for _, key in ipairs(help.callables(namespace)) do
    public[namespace.prefix .. key] = namespace.members[key]
  end
end

--- The options that a function accepts, found by calling it with its other checks off, as far as it reads them.
local function options_of(fn)
  local argument, options, found = check.argument, check.options, nil
  function check.argument(_, _, value)
    return value
  end

  function check.options(_, _, kinds)
    found = found or kinds
    error("far enough")
  end

  for _, filler in ipairs({ lk.zeros({ 1, 1 }), { lk.zeros({ 1 }) } }) do
    pcall(fn, filler, {})
  end
  check.argument, check.options = argument, options
  return found
end

describe(":help", function()
  it("gives the arguments and the meaning of every public function, class and method", function()
    local lacking = {}
    for name in pairs(public) do
      local usage = help.text(name):match("^" .. name:gsub("%p", "%%%0") .. "(%b())[^\n]*\n%S")
      lacking[#lacking + 1] = not (usage and (usage ~= "(...)" or usages[name])) and name or nil
    end
    assert.same({}, lacking)
  end)

  it("names every option of those that are written in Lua", function()
    local lacking, count = {}, 0
    for name, value in pairs(public) do
      local found = help.describe(value, name)
      local may_have_some = type(value) == "table" or found.usage:find("{") or found.usage:find("options")
        or name:find("^nn%.init%.") or name:find("^optim%.")
      for option in pairs(may_have_some and not found.results and options_of(value) or {}) do
        count = count + 1
        local is_named = (found.usage .. found.text):find("%f[%w_]" .. option .. "%f[^%w_]")
        lacking[#lacking + 1] = not is_named and name .. " " .. option or nil
      end
    end
    assert.same({}, lacking)
    assert.is_true(count > 250)
  end)

  it("knows every table of functions", function()
    local is_known, unknown = {}, {}
    for _, namespace in ipairs(namespaces) do
      is_known[namespace.members] = true
    end
    for _, namespace in ipairs(namespaces) do
      for key, value in pairs(namespace.members) do
        local has_functions = type(value) == "table" and #help.callables({ members = value }) > 0
        local is_class = has_functions and (rawget(value, "class_name") or rawget(value, "super"))
        if has_functions and not is_known[value] and not is_class then
          unknown[#unknown + 1] = namespace.prefix .. key
        end
      end
    end
    assert.same({}, unknown)
  end)

  it("has no usage line for a function that does not exist", function()
    local stale = {}
    for name in pairs(usages) do
      stale[#stale + 1] = not public[name] and name or nil
    end
    assert.same({}, stale)
  end)

  it("reads a comment and its usage line, whether the function is written in Lua, in C or made by another", function()
    assert.equal("lk.sleep(seconds)\nWaits that long.", help.text("lk.sleep"))
    assert.equal("x:numel()\nThe number of elements.", help.text("x:numel"))
    assert.equal("nn.Tanh()\nThe hyperbolic tangent.", help.text("nn.Tanh"))
    expect.contains(help.text("nn.GRU"), "bidirectional, device, dtype })\n`output, h = gru(x, h)`.")
    expect.contains(help.text("dist.stats"), "dist.stats()\nA table whose field collectives")
  end)

  it("takes a method, a bare name or another spelling, and suggests one for a slip", function()
    expect.contains(help.text("x:sum"), "x:sum(dim, ")
    expect.contains(help.text("all_reduce"), 'dist.all_reduce(tensor, { op = "sum"')
    expect.contains(help.text("nn.DistributedDataParallel"), "bucket_cap_mb")
    expect.contains(help.text("dist"), " all_gather ")
    expect.contains(help.text("epoch"), "loader:epoch()")
    expect.contains(select(2, pcall(help.text, "dist.allreduce")), "did you mean all_reduce?")
  end)
end)

describe("docs/reference.md", function()
  local page = process.read_file("docs/reference.md")

  it("is what scripts/reference.lua writes", function()
    local folder <close> = process.folder()
    local result = process.run({ process.lockstep, "scripts/reference.lua", folder.path .. "/page" })
    assert.equal(0, result.status, result.output)
    assert(page == process.read_file(folder.path .. "/page"), "it is stale: run lockstep scripts/reference.lua")
  end)

  it("has every public name, or the op that a method stands for", function()
    local function row(name)
      local quoted = "`" .. name:gsub("%p", "%%%0")
      return page:match("\n| " .. quoted .. "%([^|]*") or page:match(quoted .. "` is ")
        or page:match("\n(| [^|]*)|[^\n]* Also [^\n]*" .. quoted .. "`")
    end
    local missing = {}
    for name in pairs(public) do
      local op, in_place = name:match("^x:(.-)(_?)$")
      local of_op = op and row("lk." .. op)
      missing[#missing + 1] = not (row(name) or of_op and (in_place == "" or of_op:find("` %* $"))) and name or nil
    end
    assert.same({}, missing)
  end)
end)
