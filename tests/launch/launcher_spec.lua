-- schedule: timed
local expect = require("support.expect")
local job = require("support.job")
local process = require("support.process")
local lk = require("lockstep")
local dist = lk.dist

local function lockstep(...)
  return process.run({ process.lockstep, ... })
end

describe("the command line", function()
  it("runs a script in one process, from any folder, with its arguments and its neighbours", function()
    local folder <close> = process.folder()
    folder.write("neighbour.lua", "return 'beside'")
    local script = folder.write("s.lua", "print(require'lockstep'.dist.world_size(), require'neighbour', arg[1], ...)")
    local result = process.run({ process.lockstep, script, "-n", "a b" }, { cwd = "/" })
    assert.same({ 0, "1\tbeside\t-n\t-n\ta b\n" }, { result.status, result.output })
  end)

  it("leaves what follows the script to the script, and marks each rank's lines", function()
    local result = job.run(2, "print(...) io.stderr:write('e\\n')", { args = { "-n", "--help" } })
    expect.contains(result.stdout, "[0] -n\t--help\n", "[1] -n\t--help\n")
    expect.contains(result.stderr, "[0] e\n", "[1] e\n")
    assert.equal("plain", job.run(1, "io.write('plain')").stdout)
  end)

  it("shows the fields of a table that a script raises", function()
    expect.contains(job.run(1, "error({ code = 1 })").stderr, 'rank 0 failed: the table {"code":1}')
    expect.contains(job.run(1, "error({ message = 'text', print })").stderr, "rank 0 failed: text")
  end)

  it("gives standard input to rank 0", function()
    local result = job.run(2, "print(io.read('l'))", { input = "typed\n" })
    expect.contains(result.stdout, "[0] typed\n", "[1] nil\n")
  end)

  it("exits with 2 when it is wrong", function()
    for fragment, words in pairs({
      ["no script"] = { "--" },
      ["absent.lua"] = { "run", "absent.lua" },
      ["a directory"] = { "tests" },
      ["from 1 to 256, got '0'"] = { "run", "-n", "0", "tests/run.lua" },
      ["got 'two'"] = { "run", "-n", "two", "tests/run.lua" },
      ["--timeout must be"] = { "run", "--timeout=-1", "tests/run.lua" },
      ["--max-restarts must be"] = { "run", "--max-restarts", "1.5", "tests/run.lua" },
      ["--check-replicas must be"] = { "run", "--check-replicas", "0", "tests/run.lua" },
      ["--log-dir needs a path"] = { "run", "--log-dir", "", "tests/run.lua" },
      ["rank must be from 0 to 1"] = { "run", "-n2", "--device=cpu", "--fault", "kill:rank=2", "tests/run.lua" },
      ["did you mean 'rank'"] = { "run", "--fault", "kill:rnk=0", "tests/run.lua" },
      ["expected the form"] = { "run", "--fault=kill:0", "tests/run.lua" },
      ["cpu or cuda, got 'tpu'"] = { "run", "--device", "tpu", "tests/run.lua" },
      ["Did you mean '--device'"] = { "run", "--devic", "tests/run.lua" },
      ["missing argument"] = { "run", "-n", "2" },
      ["lockstep run"] = { "-n", "2" },
    }) do
      local result = lockstep(table.unpack(words))
      assert.equal(2, result.status)
      expect.contains(result.stderr, fragment, "Usage:")
    end
    assert.same({ 0, 0 }, { lockstep("--help").status, lockstep("run", "--help").status })
  end)

  it("says why it cannot use a GPU", function()
    if lk.device_count("cuda") > 0 then
      return pending("there is a GPU")
    end
    local result = lockstep("run", "--device", "cuda", "tests/run.lua")
    assert.equal(1, result.status)
    expect.contains(result.stderr, "no NVIDIA driver")
  end)
end)

describe("a job in which one rank fails (P3)", function()
  local function run_with(failure)
    local result = job.run(4, ([[
      local lk = require("lockstep")
      local function step()
        if lk.dist.rank() == 2 then %s end
        while lk.dist.rank() == 3 do end
        lk.dist.all_reduce(lk.ones({ 1 }))
      end
      step()
    ]]):format(failure), { timeout = 30 })
    assert.equal(1, result.status)
    return result.stderr
  end

  it("ends with that rank's traceback, and one line for the others", function()
    assert.matches("^lockstep: stopped ranks 0%-1, 3, because:\nlockstep: rank 2 failed: %S+script.lua:3: boom\n"
      .. "stack traceback:\n  %S+:3: in function 'step'\n  %S+:7: in the main chunk\n$", run_with("error('boom')"))
  end)

  it("names a signal or an exit status", function()
    expect.contains(run_with("os.execute('kill -KILL $PPID')"), "0-1, 3", "rank 2 died: killed by signal 9 (SIGKILL")
    expect.contains(run_with("os.exit(7)"), "rank 2 exited with status 7")
    expect.contains(run_with("os.exit(0)"), "rank 2 finished its script while others wait for it")
  end)

  it("shows the frames of a hook that failed", function()
    assert.matches("in function 'check'\n.*in function 'step'", run_with([[
      local x, check = lk.ones({}, { requires_grad = true }), function() error("boom") end
      x:register_hook(function() check() end)
      x:backward()]]))
  end)

  it("reports an error that all ranks share once", function()
    local result = job.run(3, "local x = = 1")
    assert.matches("^lockstep: ranks 0%-2 failed: %S+script.lua:1: unexpected symbol near '='\n$", result.stderr)
  end)
end)

describe("the first cause", function()
  --- Rank 1 does the deed while the others do as told. Returns stderr, having checked the job's end.
  local function run_with(deed, others)
    local result = job.run(3, ([[
      local lk = require("lockstep")
      local dist = lk.dist
      dist.barrier()
      if dist.rank() == 1 then print(lk.time()) %s else %s end
    ]]):format(deed, others), { timeout = 30 })
    assert.equal(1, result.status)
    assert.is_true(lk.time() - result.stdout:match("%[1%] (%S+)") < (process.under_tsan and 4 or 2))
    return result.stderr
  end

  it("ends the job within 2 s, although the others catch their errors", function()
    local stubborn = "while true do pcall(dist.barrier) lk.sleep(0.01) end"
    assert.matches("rank 1 failed: %S+ boom\n[^\n]*\n[^\n]*\n$", run_with("error('boom')", stubborn))
    assert.matches("\nlockstep: rank 1 finished too soon, so rank %d failed: ", run_with("", stubborn))
  end)

  it("may be a rank that finishes while the others compute, with a call under way", function()
    expect.contains(run_with("", "dist.barrier({ async = true }) while true do end"),
      "rank 1 finished too soon", "barrier() at ")
  end)

  it("ends the job within 2 s, although another rank is frozen", function()
    expect.contains(run_with("lk.sleep(0.1) os.exit(3)", "os.execute('kill -STOP $PPID')"),
      "stopped ranks 0, 2", "rank 1 exited with status 3")
  end)

  it("does not hide the error of a rank that caught its blame and then failed for itself", function()
    local said = run_with("error('boom')", "pcall(dist.barrier) if dist.rank() == 2 then error('own') end")
    assert.matches("rank 2 failed: %S+ own\n.*rank 1 failed: %S+ boom\n", said)
  end)

  local BACKWARD = [[
    local lk = require("lockstep")
    local rank, ddp = lk.dist.rank(), lk.nn.DDP(lk.nn.Linear(2, 2))
    ddp.module.weight:register_hook(function() assert(rank ~= 1, "boom") end)
    local _, failure = pcall(function() ddp(lk.ones({ 1, 2 })):sum():backward() end)
  ]]

  it("is the error of a rank whose backward failed, even if those that blame it exit first", function()
    local result = job.run(3, BACKWARD .. "lk.sleep(rank == 1 and 0.3 or 0) error(failure, 0)")
    assert.matches("^lockstep: stopped ranks 0, 2, because:\nlockstep: rank 1 failed: %S+ boom", result.stderr)
  end)

  it("is not hidden by the blame for an error that was caught", function()
    local result = job.run(2, BACKWARD .. "lk.sleep(0.3 * rank) error('later on ' .. rank, 0)")
    assert.matches("rank 0 failed: later on 0\nstack traceback:\n[^\n]*\n$", result.stderr)
  end)

  it("is given once when it is a mismatch between different lines", function()
    local said = run_with("dist.barrier()\n", "dist.all_reduce(lk.ones({ 1 }))")
    assert.matches("^lockstep: ranks 0%-2 failed: ", said)
    assert.equal(1, select(2, said:gsub("collective mismatch", "")))
  end)
end)

describe("the launcher", function()
  it("keeps lines whole and in order, and loses no fragment (P4)", function()
    local result = job.attempt(4, function(rank)
      for i = 1, 1000 do
        io.write("rank ", rank)
        io.write(" line ", i, "\n")
      end
      io.write("fragment")
      dist.barrier()
      os.execute("kill -KILL $PPID")
    end)
    local lines = { [0] = 0, 0, 0, 0 }
    for rank, text in result.stdout:gmatch("%[(%d)%] ([^\n]*)\n") do
      rank = tonumber(rank)
      lines[rank] = lines[rank] + 1
      assert.equal(lines[rank] <= 1000 and ("rank %d line %d"):format(rank, lines[rank]) or "fragment", text)
    end
    assert.same({ [0] = 1001, 1001, 1001, 1001 }, lines)
  end)

  it("runs two jobs at once, with no flags (P2)", function()
    local folder <close> = process.folder()
    local script = folder.write("s.lua", [[
      local lk = require("lockstep")
      for _ = 1, 300 do
        assert(lk.dist.all_reduce(lk.full({ 5000 }, tonumber(arg[1]))):mean():item() == 2 * arg[1])
      end
    ]])
    local both = '"$0" run -n 2 --device cpu "$1" 1 & "$0" run -n 2 --device cpu "$1" 100 && wait $!'
    local result = process.run({ "sh", "-c", both, process.lockstep, script })
    assert.same({ 0, "" }, { result.status, result.output })
  end)

  it("survives closed standard streams, and refuses a script that only one rank could read", function()
    local folder <close> = process.folder()
    local function status_of(line)
      local script = folder.write("s.lua", "print(('x'):rep(9000)) require('lockstep').dist.barrier()")
      return process.run({ "sh", "-c", line, process.lockstep, script }).status
    end
    assert.equal(0, status_of('"$0" run -n 2 --device cpu "$1" <&- >&- 2>&-'))
    assert.equal(2, status_of('cat "$1" | "$0" run -n 2 --device cpu /dev/stdin'))
  end)

  it("lets a rank start a job of its own", function()
    job.on_ranks(2, function()
      assert.equal(0, job.attempt(3, function(_, world) assert.equal(3, world) end).status)
    end)
  end)

  for signal, status in pairs({ INT = 130, TERM = 143, KILL = 137 }) do
    it(("leaves no rank or child of one after SIG%s (P1)"):format(signal), function()
      local folder <close> = process.folder()
      local result = job.run(3, [[
        local lk = require("lockstep")
        local rank, stat = lk.dist.rank(), io.open("/proc/self/stat"):read("a")
        local own, launcher = stat:match("^(%d+) %b() . (%d+)")
        local pipe = io.popen("echo $$; exec sleep 100") -- collecting it would wait for the child
        local child = pipe:read("l")
        io.open(arg[1] .. "/" .. rank, "w"):write(own, " ", child, " "):close()
        lk.dist.barrier()
        if rank == 0 then io.popen("kill -" .. arg[2] .. " " .. launcher) end
        while rank == 1 do end
        lk.dist.barrier()
      ]], { args = { folder.path, signal }, timeout = 30 })
      assert.equal(status, result.status)
      local pids = {}
      for rank = 0, 2 do
        for pid in process.read_file(folder.path .. "/" .. rank):gmatch("%d+") do
          pids[#pids + 1] = pid
        end
      end
      assert.same({ 6, {} }, { #pids, process.survivors(pids, 5) })
    end)

    it(("leaves nothing after SIG%s during start-up (P1)"):format(signal), function()
      local folder <close> = process.folder()
      for _, delay in ipairs({ 0.002, 0.01, 0.02, 0.05 }) do
        local line = ('timeout --foreground -s %s %g lockstep run -n 16 --device cpu "$PWD/s.lua"; echo $?')
        local result = process.shell(line:format(signal, delay), "while true do end", { folder = folder })
        assert.equal(signal == "KILL" and "137\n" or "124\n", result.stdout)
      end
      local pids = {}
      local pattern = folder.path .. "/[s].lua" -- which grep's own command line does not match
      for pid in process.run({ "sh", "-c", 'grep -ls "$0" /proc/[0-9]*/cmdline', pattern }).stdout:gmatch("%d+") do
        pids[#pids + 1] = pid
      end
      assert.same({}, process.survivors(pids, 5))
    end)
  end
end)
