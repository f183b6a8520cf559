local process = require("support.process")
local target = require("support.target")

local SCRIPT = [[
local lk = require "lockstep"
local nn, dist, rank, device = lk.nn, lk.dist, tonumber(arg[1]), arg[2]
dist.init { store = dist.FileStore("store"), rank = rank, world_size = 2 }

local function build()
  lk.manual_seed(7)
  return nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 3)):to(device)
end

for _, way in ipairs { "module", "no_sync" } do
  local reference, ddp = build(), nn.DDP(build())
  lk.no_grad(ddp, lk.ones({ 1, 2 }, { device = device }))
  local agreements = {}
  for iteration = 0, 3 do
    local x, y = lk.randn({ 2, 2 }, { device = device }), lk.randn({ 2, 3 }, { device = device })
    local function step(model, first, rows)
      nn.functional.mse_loss(model(x:narrow(1, first, rows)), y:narrow(1, first, rows)):backward()
    end
    step(reference, 1, 2)
    if iteration % 2 == 1 then
      step(ddp, rank + 1, 1)
    elseif way == "module" then
      step(ddp.module, rank + 1, 1)
    else
      ddp:no_sync(step, ddp, rank + 1, 1)
    end
    local count = 0
    for i, parameter in ipairs(reference:parameters()) do
      count = count + (lk.allclose(parameter.grad, ddp:parameters()[i].grad, { atol = 1e-6 }) and 1 or 0)
    end
    agreements[#agreements + 1] = count
  end
  print(way, table.concat(agreements, " "))
end
]]

describe("accumulation #device", function()
  it("agrees with one process after each synced backward, and only then, from a FileStore (F5)", function()
    local line = ("lockstep s.lua 0 DEVICE > first & lockstep s.lua 1 DEVICE && wait $! && cat first")
      :gsub("DEVICE", target.type)
    local result = process.shell(line, SCRIPT)
    assert.same({ 0, ("module\t0 4 0 4\nno_sync\t0 4 0 4\n"):rep(2) }, { result.status, result.output })
  end)
end)
