-- The members of a namespace that load on first use.
local job = require("support.job")
local lk = require("lockstep")

describe("a rarely used name", function()
  it("loads its module only when it is read, and leaves a script's own in place", function()
    local result = job.run(1, [[
      local lk = require "lockstep"
      local nn, optim = lk.nn, lk.optim
      optim.SGD(nn.Linear(1, 1):parameters())
      assert(nn.Absent == nil and optim.Absent == nil)
      for _, name in ipairs { "nn.activations", "nn.interpolate", "nn.clone", "optim.written", "optim.plateau" } do
        assert(not package.loaded["lockstep." .. name], name)
      end
      nn.Mish = "mine"
      assert(nn.ELU.class_name == "ELU" and nn.Mish == "mine")
      assert(select(2, pcall(function() nn.GruopNorm(1, 1) end)):find("did you mean 'GroupNorm'"))
    ]])
    assert(result.status == 0, result.output)
  end)

  it("is found by its name, as well as by pairs", function()
    local listed = {}
    for _, path in ipairs({ "nn", "nn.functional", "nn.utils", "optim", "optim.lr_scheduler" }) do
      for name in pairs(load("return (...)." .. path)(lk)) do
        listed[#listed + 1] = ("assert(lk.%s.%s, %q)"):format(path, name, name)
      end
    end
    assert.is_true(#listed > 200)
    -- A name that was left out of its list would still arrive with its neighbours, so the lists are compared too.
    local result = job.run(1, ([[
      local lk, lazy = require "lockstep", require "lockstep.lazy"
      local namespaces = { lk.nn, lk.nn.functional, lk.nn.utils, lk.optim, lk.optim.lr_scheduler }
      local _, pending = debug.getupvalue(lazy.extend, 1)
      local declared = {}
      for _, namespace in ipairs(namespaces) do
        for module, names in pairs(pending[namespace]) do declared[module] = names end
      end
      for module, names in pairs(declared) do
        local count = 0
        for name in pairs(require(module)) do
          assert((" " .. names .. " "):find("%%s" .. name .. "%%s"), name .. " is not declared")
          count = count + 1
        end
        assert(count == select(2, names:gsub("%%S+", "")), module)
      end
      %s
    ]]):format(table.concat(listed, "\n")))
    assert(result.status == 0, result.output)
  end)
end)
