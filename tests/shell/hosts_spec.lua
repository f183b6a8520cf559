-- Two launchers on loopback, each of which stands for a host.
local crowd = require("hosts.crowd")
local dialogue = require("support.dialogue")
local expect = require("support.expect")
local needs = require("support.needs")
local process = require("support.process")

local across = needs(it, pending, crowd.has_gloo, "Lockstep was built without Gloo")

--- Starts `lockstep VERB` with two ranks on each node. Only node 0 has input.
local function start(verb, script, token)
  local port, nodes = crowd.free_port(), {}
  for node = 0, 1 do
    local line = ("lockstep %s -n 2 --device cpu --nnodes 2 --node-rank %d --master-addr 127.0.0.1 --master-port %d %s")
      :format(verb, node, port, (script and "s.lua" or "") .. (node == 1 and " < /dev/null" or ""))
    nodes[node] = dialogue(line, { script = script, env = { LOCKSTEP_TOKEN = token or "the token" } })
  end
  return setmetatable(nodes, {
    __close = function()
      local _ <close> = nodes[0]
      local _ <close> = nodes[1]
    end,
  })
end

local BREAKS_ON_NODE_1 = [[
local lk = require "lockstep"
local x = lk.tensor(lk.dist.rank())
if lk.dist.rank() == 3 then lk.breakpoint() end
print("sum", lk.dist.all_reduce(x):item())]]

describe("node 0's prompt", function()
  across("runs lines on every host, and works on after a cancel and a mismatch", function()
    local nodes <close> = start("shell")
    local shell = nodes[0]
    shell:line("function sum(n) return dist.all_reduce(lk.tensor(rank + n)):item() end"):line("print(rank // 2 + 70)")
    shell:expect("[0-1] 70\n[2-3] 71")
    shell:line("@0,3 sum(0)"):expect("[0,3] waiting for ranks 1-2 in all_reduce")
    shell:line("@1-2 sum(0)"):expect("[0-3] 6.0")
    shell:line("@2 sum(0)"):line(":cancel"):line("sum(1)"):expect("cancelled", "[0-3] 10.0")
    shell:line("dist.all_reduce(lk.ones{ 1 + rank // 3 })"):line("sum(2)"):expect("mismatch", "[0-3] 14.0")
    shell:line(":diff lk.tensor(rank // 3)"):expect("[3] differs in 1 of 1")
    assert.same({ 1, 0 }, { shell:finish(), nodes[1]:status() })
  end)

  across("opens for a breakpoint on another host", function()
    local nodes <close> = start("run", BREAKS_ON_NODE_1)
    nodes[0]:line("@3 x:add_(100) and nil"):line(":continue"):expect("[3] breakpoint at s.lua:3", "sum\t106.0")
    assert.same({ 0, 0 }, { nodes[0]:status(), nodes[1]:status() })
  end)

  across("ends every host on :quit", function()
    local nodes <close> = start("run", BREAKS_ON_NODE_1)
    nodes[0]:line(":quit")
    assert.same({ 1, 1 }, { nodes[0]:status(), nodes[1]:status() })
    expect.contains(nodes[1]:output(), "quit at a breakpoint")
  end)

  across("opens for an error on another host", function()
    local nodes <close> = start("run --post-mortem", (BREAKS_ON_NODE_1:gsub("lk.breakpoint%(%)", "error('bad batch')")))
    nodes[0]:line("@3 x:item() + 40"):expect("[3] failed at s.lua:3", "[3] 43.0")
    assert.same({ 1, 1 }, { nodes[0]:finish(), nodes[1]:status() })
    expect.contains(nodes[0]:output(), "rank 3 failed: s.lua:3: bad batch")
  end)

  across("goes on after a rank of another host has died", function()
    local nodes <close> = start("shell")
    nodes[0]:line("@3 os.execute('kill -KILL $PPID')"):expect("[3] died: killed by signal 9")
    require("lockstep").sleep(1.5) -- the launchers would have ended the job by now
    nodes[0]:line("world * 11"):expect("[0-2] 44")
    assert.same({ 1, 1 }, { nodes[0]:finish(), nodes[1]:status() })
  end)

  across("leaves no host at a breakpoint when it is killed", function()
    local nodes <close> = start("run", BREAKS_ON_NODE_1)
    nodes[0]:expect("lockstep attach")
    os.execute("kill -KILL " .. nodes[0]:pid())
    assert.equal(1, nodes[1]:status())
  end)

  across("leaves no rank at a breakpoint if that rank's host leader dies before it can pass on the news", function()
    local nodes <close> = start("run", BREAKS_ON_NODE_1)
    nodes[0]:expect("lockstep attach")
    os.execute(("kill -KILL %d %d"):format(nodes[1]:children()[1], nodes[0]:pid()))
    assert.not_equal(0, nodes[1]:status())
  end)
end)

describe("code for another host", function()
  across("is refused with the wrong token, and taken with the right one", function()
    local nodes <close> = start("run", BREAKS_ON_NODE_1)
    nodes[0]:expect("lockstep attach")
    local function attach(token)
      local options = { input = "x:add_(#'" .. token .. "') and nil\n:continue", env = { LOCKSTEP_TOKEN = token } }
      return process.run({ process.lockstep, "attach", nodes[0]:pid() }, options)
    end
    for _, wrong in ipairs({ "a guess", "" }) do
      local refused = attach(wrong)
      assert.equal(1, refused.status)
      expect.contains(refused.stderr, "LOCKSTEP_TOKEN")
    end
    assert.equal(0, attach("the token").status)
    nodes[1]:expect("sum\t42.0")
  end)

  across("cannot be sent in a job that has no token", function()
    local shell <close> = start("shell", nil, "")
    assert.equal(2, shell[0]:status())
    expect.contains(shell[0]:output(), "LOCKSTEP_TOKEN")

    local nodes <close> = start("run", BREAKS_ON_NODE_1, "")
    assert.same({ 1, 1 }, { nodes[0]:status(), nodes[1]:status() })
    expect.contains(nodes[0]:output(), "breakpoint: ", "LOCKSTEP_TOKEN")
  end)
end)
