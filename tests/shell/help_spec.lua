local expect = require("support.expect")
local help = require("lockstep.shell.help")
local topics = require("lockstep.shell.topics")

local function public_functions()
  local found = {}
  for _, namespace in ipairs(help.namespaces()) do
    for key, value in pairs(namespace[2]) do
      local is_class = type(value) == "table" and rawget(value, "class_name") and key ~= "super"
      if (type(value) == "function" or is_class) and not key:find("^_") then
        found[namespace[1] .. key] = true
      end
    end
  end
  return found
end

describe(":help", function()
  it("gives the arguments and the meaning of every public function and class", function()
    local lacking = {}
    for name in pairs(public_functions()) do
      local usage = help.text(name):match("^" .. name:gsub("%p", "%%%0") .. "(%b())[^\n]*\n%S")
      lacking[#lacking + 1] = not (usage and (usage ~= "(...)" or topics[name])) and name or nil
    end
    assert.same({}, lacking)
  end)

  it("has no topic for a function that does not exist", function()
    local public, stale = public_functions(), {}
    for name in pairs(topics) do
      stale[#stale + 1] = not public[name] and name or nil
    end
    assert.same({}, stale)
  end)

  it("takes a method, a bare name or another spelling, and suggests one for a slip", function()
    expect.contains(help.text("x:sum"), "x:sum(dim, ")
    expect.contains(help.text("all_reduce"), 'dist.all_reduce(tensor, { op = "sum"')
    expect.contains(help.text("nn.DistributedDataParallel"), "bucket_cap_mb")
    expect.contains(help.text("dist"), " all_gather ")
    expect.contains(select(2, pcall(help.text, "dist.allreduce")), "did you mean all_reduce?")
  end)
end)
