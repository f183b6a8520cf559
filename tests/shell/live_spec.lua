-- What needs a person's timing: Ctrl-C, streaming, deaths, and the terminal.
local dialogue = require("support.dialogue")
local expect = require("support.expect")
local native = require("support.native")
local process = require("support.process")
local target = require("support.target")

local SHELL = "lockstep shell -n 3 " .. table.concat(target.run_flags, " ")
local LOOP = ("while true do %s end"):format(process.SPIN)

for _, way in ipairs({ "a pipe", "a terminal" }) do
  local options = { terminal = way == "a terminal" }

  describe("the shell through " .. way, function()
    it("interrupts loops, sleeps and waits, and keeps its state #device", function()
      local shell <close> = dialogue(SHELL, options)
      shell:line("x = lk.ones({ 1000 }, { device = dist.device() })")
      for index, loop in ipairs({
        LOOP,
        ("while true do pcall(function() for _ = 1, 1e9 do %s end end) end"):format(process.SPIN),
        ("coroutine.wrap(function() %s end)()"):format(LOOP),
        "lk.sleep(1000)",
        "return lk.sleep(1000)",
        "lk.no_grad(function() while true do dist.all_reduce(x:clone()) end end)",
        "if rank == 0 then lk.sleep(1000) else dist.barrier() end",
      }) do
        shell:line("print('go' .. " .. index .. ") " .. loop):expect("go" .. index)
        shell:interrupt():expect("interrupted")
        shell:line("dist.all_reduce(x:clone()):sum():item() + " .. index .. ", lk.is_grad_enabled()")
          :expect(("[0-2] %d.0\ttrue"):format(3000 + index))
      end
      assert.equal(options.terminal and 0 or 1, shell:finish())
    end)

    it("interrupts a call that was left waiting", function()
      local shell <close> = dialogue(SHELL, options)
      shell:line("@1 dist.all_reduce(lk.tensor(5))"):expect("or :cancel.", options.terminal and "> " or "")
      shell:interrupt():expect("[1] prompt:1: all_reduce: interrupted")
      shell:line("dist.all_reduce(lk.tensor(7)):item()"):expect("[0-2] 21.0")
    end)

    it("streams the output of a long line", function()
      local shell <close> = dialogue(SHELL, options)
      shell:line("if rank == 1 then os.execute('echo early$((1+1)) >&2') end "
        .. "while not io.open('flag') do lk.sleep(0.01) end")
      shell:expect("[1] early2")
      shell.folder.write("flag", "")
      shell:line("world * 11"):expect("[0-2] 33")
    end)

    it("reports a rank that dies, and goes on with the others", function()
      local shell <close> = dialogue(SHELL, options)
      shell:line("@1 os.execute('kill -KILL $PPID')"):expect("[1] died: killed by signal 9 (SIGKILL)")
      require("lockstep").sleep(1.5) -- the launcher would have ended the job by now
      shell:line("rank * 7 + 1"):expect("[0] 1", "[2] 15")
      shell:line("dist.barrier()"):expect("rank 1 failed")
      shell:line(":ranks"):expect("[1] died: killed")
      assert.equal(1, shell:finish())
      expect.contains(shell:output(), "rank 1 died: killed by signal 9")
    end)

    it("leaves no rank behind when it is killed", function()
      local shell <close> = dialogue(SHELL, options)
      shell:line("world * 11"):expect("[0-2] 33")
      local pids = shell:children()
      assert.equal(4, #pids) -- the ranks and the prompt
      os.execute("kill -KILL " .. shell:pid())
      assert.same({}, process.survivors(pids, 5))
    end)
  end)
end

describe("the shell at a terminal", function()
  it("edits, completes from live values, and remembers", function()
    local shell <close> = dialogue(SHELL, { terminal = true })
    shell:expect("[0-2]> ")
    shell:line("settings = { alpha_rate = 12, alpha_decay = 34, w = lk.ones{ 5, 3 } }"):expect("[0-2]> ")
    shell:send("setti\t"):expect("ngs")
    shell:send(".al\t"):expect("pha_")
    shell:send("\t"):expect("alpha_decay  alpha_rate")
    shell:send("r\t"):expect("ate")
    shell:line("\1" .. "100 + "):expect("[0-2] 112", "> ")
    shell:line("settings.w:nume\t()"):expect("[0-2] 15", "> ")
    shell:line("\27[A\27[A + 1"):expect("[0-2] 113", "> ")
    shell:send("for i = 1, 2 do\n"):expect(">> ")
    shell:interrupt():expect("[0-2]> ")
    shell:line("'é' .. 'ü'"):expect("[0-2] éü", "> ")
    assert.equal(0, shell:finish())

    local later <close> = dialogue("lockstep",
      { terminal = true, env = { LOCKSTEP_HISTORY = shell.folder.path .. "/history" } })
    later:expect("[0]> ")
    later:line("\27[A"):expect("[0] éü")
  end)

  it("takes a paste, tabs and all", function()
    local shell <close> = dialogue(SHELL, { terminal = true })
    shell:expect("[0-2]> ")
    shell:send("function f(n)\n\tif n > 1 then\n\t\treturn n *\tf(n - 1)\n\tend\n\treturn 1\nend\nf(5)\nf(6)\n")
    shell:expect("[0-2] 120", "[0-2] 720")
  end)

  it("echoes a line once, however soon after the prompt it is typed", function()
    local folder <close> = process.folder()
    local env, obstacle = native.environment("shell/slow_terminal", folder)
    if not env then
      return pending(obstacle)
    end
    local shell <close> = dialogue(SHELL, { terminal = true, env = env })
    shell:expect("[0-2]> ")
    assert.equal("6 * 7\n[0-2] 42\n[0-2]> ", shell:line("6 * 7"):expect("[0-2]> "))
    assert.equal(0, shell:finish())
  end)

  it("takes lines and a Ctrl-D that were typed while it was busy", function()
    local shell <close> = dialogue(SHELL, { terminal = true })
    shell:line("print(6 * 7) while not io.open('flag') do lk.sleep(0.01) end"):expect("[0-2] 42")
    shell:send("6 * 8\n6 * 9\n\4"):expect("6 * 9") -- the terminal's own echo
    shell.folder.write("flag", "")
    shell:expect("[0-2] 48", "[0-2] 54")
    assert.equal(0, shell:status())
  end)

  it("does not take Ctrl-Space at the prompt for Ctrl-D", function()
    local shell <close> = dialogue(SHELL, { terminal = true })
    shell:expect("[0-2]> ")
    shell:line("\0" .. "6 * 7"):expect("[0-2] 42")
  end)

  it("restores the terminal's modes, however it ends", function()
    local script = "stty -g > before; " .. SHELL .. "; until stty -g | cmp -s - before; do sleep 1; done; echo restored"
    for _, signal in ipairs({ "TERM", "KILL" }) do
      local shell <close> = dialogue("sh run", { terminal = true, files = { run = script } })
      shell:expect("[0-2]> ")
      os.execute(("kill -%s %s"):format(signal, shell:children()[1]))
      shell:expect("restored")
    end
  end)

  it("takes a SIGINT that only the launcher got", function()
    local shell <close> = dialogue(SHELL, { terminal = true })
    shell:line("print(6 * 7) " .. LOOP):expect("[0-2] 42")
    os.execute("kill -INT " .. shell:pid())
    shell:expect("interrupted")
  end)

  it("does not pass a signal on to whatever started it", function()
    local shell <close> = dialogue("sh run", { terminal = true, files = { run = SHELL .. "; echo status $?" } })
    shell:expect("[0-2]> ")
    local launcher = shell:children()[1]
    os.execute("kill -TERM " .. shell:children(launcher)[4])
    shell:expect("the prompt was killed by signal 15", "status 1")
  end)

  it("says that it was killed, even if the launcher hears first that the ranks have left", function()
    local shell <close> = dialogue("sh run", { terminal = true, files = { run = SHELL .. "; echo status $?" } })
    shell:expect("[0-2]> ")
    local launcher = shell:children()[1]
    local children = shell:children(launcher)
    process.run({ "sh", "-c", ([[
      kill -STOP %s; kill -TERM %s
      for rank in %s; do until grep -q '^State:.Z' /proc/$rank/status; do sleep 0.01; done; done
      kill -CONT %s
    ]]):format(launcher, children[4], table.concat(children, " ", 1, 3), launcher) })
    shell:expect("the prompt was killed by signal 15", "status 1")
  end)

  it("is in colour, unless NO_COLOR is set", function()
    for _, env in ipairs({ {}, { NO_COLOR = "1" } }) do
      local shell <close> = dialogue(SHELL, { terminal = true, env = env })
      shell:line("world * 5"):expect("[0-2] 15")
      assert.equal(not env.NO_COLOR, shell:output(true):find("\27%[%d+m") ~= nil)
    end
  end)
end)
