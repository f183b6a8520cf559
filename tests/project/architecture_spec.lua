-- docs/architecture.md names only what exists. It writes a path from the top of the repository, and it writes a
-- function as `name()`, followed by the file that has it.
local dir = require("pl.dir")
local path = require("pl.path")
local process = require("support.process")
local utils = require("pl.utils")

local page = process.read_file("docs/architecture.md")

local function is_path(span)
  return span:find("/") or span:find("%.c$") or span:find("%.h$") or span:find("%.lua$")
end

--- A C function is defined or declared from the first column, where no call can stand.
local function has_function(file, name)
  local pattern = file:find("%.lua$") and "function %s%%(" or "\n%%a[^\n(]-[ *]%s%%("
  return process.read_file(file):find(pattern:format(utils.escape(name)))
end

local function faults_of(text)
  local faults, functions = {}, {}
  for span in text:gmatch("`([^`]+)`") do
    if span:find("%(%)$") then
      functions[#functions + 1] = span:sub(1, -3)
    elseif is_path(span) then
      faults[#faults + 1] = not path.exists(span) and span .. " does not exist" or nil
      for _, name in ipairs(functions) do
        faults[#faults + 1] = not (path.isfile(span) and has_function(span, name)) and span .. " has no " .. name or nil
      end
      functions = {}
    end
  end
  for _, name in ipairs(functions) do
    faults[#faults + 1] = "no file follows " .. name
  end
  return faults
end

local function c_sources()
  local texts = {}
  for _, folder in ipairs({ "core", "lua/bind" }) do
    for _, file in ipairs(dir.getallfiles(folder)) do
      texts[#texts + 1] = file:find("%.[ch]$") and process.read_file(file) or nil
    end
  end
  return table.concat(texts)
end

local function set_of(iterator)
  local set = {}
  for item in iterator do
    set[item] = true
  end
  return set
end

describe("docs/architecture.md", function()
  local sources = c_sources()

  it("names only files that exist, and functions that those files have", function()
    assert.same({}, faults_of(page))
    assert.is_true(select(2, page:gsub("%(%)`", "")) > 50)
  end)

  it("names only C types and macros that exist", function()
    for span in page:gmatch("`([%w_]+)`") do
      local is_c_name = span:lower():find("^lk_") or span:lower():find("^bind_")
      assert(not is_c_name or sources:find("%f[%w_]" .. span .. "%f[^%w_]"), span)
    end
  end)

  it("has a row for every layer of the runtime, and for every thread that it starts", function()
    for _, folder in ipairs(dir.getdirectories("core")) do
      assert.matches("\n| `" .. folder .. "/` |", page, 1, true)
    end
    assert.same(set_of(sources:gmatch('lk_thread_start%("([^"]+)"')), set_of(page:gmatch("| `(lk%-%a+)` |")))
  end)

  it("would fail on a missing file, or on a function that its file only calls", function()
    assert.same({
      "core/absent.c does not exist",
      "core/ddp/backward.c has no lk_reduction_finish",
      "lua/lockstep/nn/ddp/init.lua has no tag_outputs",
      "no file follows begin",
    }, faults_of("`core/absent.c` `lk_reduction_finish()` `core/ddp/backward.c` "
      .. "`tag_outputs()` `DDP:forward()` `lua/lockstep/nn/ddp/init.lua` `begin()`"))
  end)
end)
