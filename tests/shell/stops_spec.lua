-- schedule: timed
-- Breakpoints, post-mortems and `lockstep attach`.
local dialogue = require("support.dialogue")
local expect = require("support.expect")
local process = require("support.process")
local target = require("support.target")

local RUN = "lockstep run -n 2 " .. table.concat(target.run_flags, " ")

--- With "slow" it takes its time until there is a file called hurry.
local TRAINING = [[
local lk = require "lockstep"
local nn, dist, device = lk.nn, lk.dist, lk.dist.device()
lk.manual_seed(dist.rank())
local ddp = nn.DDP(nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1)):to(device))
local opt = lk.optim.Adam(ddp:parameters())
local function train(step)
  local loss = (ddp(lk.randn({ 3, 4 }, { device = device }) * math.random()) ^ 2):mean()
  if arg[1] == "break" and step == 5 and dist.rank() == 1 then lk.breakpoint() end
  loss:backward()
  opt:step()
  opt:zero_grad()
end
for step = 1, 60 do
  train(step)
  if step == 2 then print("started") end
  if arg[1] == "slow" and not io.open("hurry") then lk.sleep(0.2 + 0.05 * dist.rank()) end
end
print(("result %a"):format(ddp.module[1].weight:sum():item()))
]]

local undisturbed
local function expect_undisturbed(output)
  undisturbed = undisturbed or process.shell(RUN .. " s.lua", TRAINING).stdout:match("result %S+")
  expect.contains(output, "[0] " .. undisturbed, "[1] " .. undisturbed)
end

local function attach(job, input)
  return process.run({ process.lockstep, "attach", job:pid() }, { input = input })
end

describe("a breakpoint", function()
  for _, terminal in ipairs({ false, true }) do
    local way = terminal and "terminal" or "pipe"
    it(("outlasts the timeout and a typo, and changes nothing (P5, %s) #device"):format(way), function()
      local job <close> = dialogue(RUN .. " --timeout 3 s.lua break", { script = TRAINING, terminal = terminal })
      job:line("@1 step * 101"):expect("[1] breakpoint at s.lua:8", "[1] 505")
      require("lockstep").sleep(3.5)
      job:line("setp + 1"):expect("attempt to perform arithmetic")
      job:line("dist.all_reduce(lk.ones{ 2 } + lk.rand{ 2 } * math.random() * 0):sum():item() + 40")
        :expect("[0-1] 44.0")
      job:line(":continue")
      assert.equal(0, job:status())
      expect_undisturbed(job:output())
    end)
  end

  it("ends every rank on :quit (P5)", function()
    local result = process.shell("echo :quit | " .. RUN .. " s.lua break", TRAINING)
    assert.equal(1, result.status)
    expect.contains(result.stderr, "ranks 0-1 failed: quit at a breakpoint")
    assert.is_nil(result.stdout:find("result"))
  end)

  it("says how to attach when there is no input, and waits", function()
    local job <close> = dialogue(RUN .. " s.lua break < /dev/null", { script = TRAINING })
    job:expect("lockstep attach " .. job:pid())
    local visit = attach(job, "@1 step\n:where\n:continue\n")
    assert.equal(0, visit.status)
    expect.contains(visit.stdout, "[1] 5\n", "> s.lua:8: in function 'train'\n      s.lua:14: in the main chunk")
    assert.equal(0, job:status())
    expect_undisturbed(job:output())
  end)

  it("puts a frame's locals and upvalues in scope, to read and to change, with or without a launcher", function()
    for _, start in ipairs({ "lockstep", "lockstep run -n 1" }) do
      local input = [[x, scale\nx = x + 1; scale = 100\n:up\nx\n:up\n:down\n:continue\nx\n:c\n]]
      local result = process.shell(("printf '%s' | %s s.lua"):format(input, start), [[
local lk, scale = require "lockstep", 10
local function f(x)
  lk.breakpoint()
  return x * scale
end
for x = 1, 2 do print("got", f(x * 3)) end]])
      assert.equal(0, result.status)
      expect.contains(result.stdout, "[0] 3\t10\n[0] s.lua:6: in the main chunk\n[0] 1\n", "(outermost)", "got\t400",
        "[0] 6\n", "got\t600")
    end
  end)

  it("leaves no prompt behind when its job is killed", function()
    for _, start in ipairs({ "lockstep", RUN }) do
      local job <close> = dialogue(start .. " s.lua", { script = 'require("lockstep").breakpoint()' })
      job:expect("lockstep attach")
      local children = job:children()
      assert.equal(start == RUN and 3 or 1, #children)
      os.execute("kill -KILL " .. job:pid())
      assert.same({}, process.survivors(children, 5))
    end
  end)

  it("holds a rank that would otherwise run on", function()
    local result = process.shell([[printf '@0 a = n\nlk.sleep(0.3)\n@0 a == n\n:kill\n' | ]] .. RUN .. " s.lua", [[
local lk, n = require "lockstep", 0
if lk.dist.rank() == 1 then lk.breakpoint() end
while true do n = n + 1 ]] .. process.SPIN .. " end")
    expect.contains(result.output, "[0] paused at s.lua:3", "[0] true", "killed from the prompt")
  end)
end)

describe("--post-mortem", function()
  it("opens the prompt at the error, and then ends the job with it", function()
    local result = process.shell([[printf '@1 secret\n:where\n' | ]] .. RUN .. " --post-mortem s.lua", [[
local dist = require("lockstep").dist
local function check(secret) assert(dist.rank() == 0, "bad batch") end
check(42)
dist.barrier()]])
    assert.equal(1, result.status)
    expect.contains(result.stdout, "[1] failed at s.lua:2", "[1] 42", "[0] waiting for rank 1 in barrier() at s.lua:4")
    assert.matches("rank 1 failed: [^\n]*bad batch\n", result.stderr)
  end)

  it("shows that no weight was updated from a mismatch #device", function()
    local result = process.shell([[printf 'w:item()\nw.grad:fill_(1) and opt:step()\nw:item() + 10\n' | ]] .. RUN
      .. " --post-mortem s.lua", [[
local lk = require "lockstep"
local w = lk.ones({}, { device = lk.dist.device(), requires_grad = true })
local opt = lk.optim.SGD({ w }, { lr = 1 })
w.grad = lk.dist.all_reduce(w:detach():clone())
lk.synchronize()
lk.sleep(0.2 * lk.dist.rank()) -- so that rank 0 launches, and queues its step behind that
lk.dist.all_reduce(w.grad, { op = lk.dist.rank() == 0 and "sum" or "max" })
opt:step()
lk.synchronize()]])
    expect.contains(result.stdout, "collective mismatch", "[0-1] 1.0\n", "[0-1] 10.0\n")
  end)
end)

describe("lockstep attach", function()
  it("pauses every rank after one step, and the run then gives the same bits #device", function()
    local job <close> = dialogue(RUN .. " s.lua slow", { script = TRAINING })
    job:expect("started")
    for _, ending in ipairs({ ":continue", ":quit", "" }) do
      local visit = attach(job, "step\ndist.all_gather(lk.rand{ 1 }):numel(), math.random(1, 1)\n:diff ddp\n" .. ending)
      assert.equal(0, visit.status)
      assert.matches("^%[0%-1%] paused after step (%d+) at s.lua:10[^\n]*\n%[0%-1%] %1\n"
        .. "%[0%-1%] 2\t1\nddp is the same", visit.stdout)
    end
    job.folder.write("hurry", "")
    assert.equal(0, job:status())
    expect_undisturbed(job:output())
  end)

  it("pauses a job with an optimizer of its own after one step, where an edit keeps the replicas equal", function()
    local script = TRAINING:gsub("lk.optim.Adam", [[(function()
  local Plain = lk.optim.Optimizer:extend("Plain", { lr = 0.01 })
  function Plain:update(parameter, gradient, _, group) parameter:sub_(gradient, { alpha = group.lr }) end
  return Plain
end)()]])
    local job <close> = dialogue(RUN .. " s.lua slow", { script = script })
    job:expect("started")
    local visit = attach(job, "opt.param_groups[1].lr = 0.05\n:continue")
    assert.matches("^%[0%-1%] paused after step %d+ at", visit.stdout)
    job.folder.write("hurry", "")
    assert.equal(0, job:status())
    local result = job:output():match("result %S+")
    expect.contains(job:output(), "[0] " .. result, "[1] " .. result)
  end)

  it("pauses a stuck job where it stands, and what is typed cannot pair with its call", function()
    local job <close> = dialogue(RUN .. " s.lua", {
      script = [[
local lk = require "lockstep"
local x, stuck = lk.tensor(1 + lk.dist.rank()), lk.dist.rank() == 1
print("started")
while stuck do ]] .. process.SPIN .. [[ end
print("sum", lk.dist.all_reduce(x):item())]],
    })
    job:expect("started", "started")
    local visit = attach(job, "@1 dist.all_reduce(lk.tensor(50))\n:cancel\ndist.all_reduce(lk.tensor(7)):item()\n"
      .. ":ranks\nx:free()\n@1 stuck = false\n")
    expect.contains(visit.stdout, "waiting for rank 1 in all_reduce(float32 [], op = sum) at s.lua:5",
      "[1] waiting for rank 0 in all_reduce(float32 [], op = sum) at prompt:1", "[0-1] 14.0", "[1] paused at s.lua:4")
    assert.equal(1, job:status()) -- x was freed, which is an error and no crash
    expect.contains(job:output(), "freed")
  end)

  it("can cancel the script's own call, or kill the job", function()
    local source = [[
local lk = require "lockstep"
print("started")
if lk.dist.rank() == 0 then print(pcall(lk.dist.barrier)) else while not go do lk.sleep(0.01) end end
print("sum", lk.dist.all_reduce(lk.tensor(2)):item())
lk.sleep(1000)]]
    local job <close> = dialogue(RUN .. " s.lua", { script = source })
    job:expect("started", "started")
    attach(job, ":cancel\ngo = true\n")
    job:expect("cancelled", "sum\t4.0", "sum\t4.0")
    attach(job, ":kill\n")
    assert.equal(1, job:status())
    expect.contains(job:output(), "killed from the prompt")
  end)

  it("admits one prompt at a time, and lets the job go on if that is killed", function()
    local job <close> = dialogue(RUN .. " s.lua slow", { script = TRAINING })
    job:expect("started")
    local first <close> = dialogue("lockstep attach " .. job:pid())
    first:expect("paused after step")
    expect.contains(attach(job, "").stderr, "another prompt is attached")
    job.folder.write("hurry", "")
    os.execute("kill -KILL " .. first:pid())
    assert.equal(0, job:status())
    expect_undisturbed(job:output())
  end)

  it("reaches ranks that were started by hand, and met in a store", function()
    local job <close> = dialogue("sh -c 'lockstep s.lua 1 & lockstep s.lua 0; wait'", {
      script = [[
local lk = require "lockstep"
lk.sleep(0.2) -- so that each has first said where it listens as a job of one
lk.dist.init { store = lk.dist.FileStore("store"), rank = tonumber(arg[1]), world_size = 2 }
io.stdout:setvbuf("no")
if arg[1] == "1" then print("process " .. io.open("/proc/self/stat"):read("n") .. ";") end
while not go do lk.sleep(0.01) end]],
    })
    local pid = job:expect("process ", ";"):match("process (%d+)")
    local visit = process.run({ process.lockstep, "attach", pid }, { input = "rank + 10\ngo = true\n" })
    expect.contains(visit.stdout, "[0] 10\n[1] 11\n")
    assert.equal(0, job:status())
  end)

  it("says when there is no such job", function()
    local result = process.run({ process.lockstep, "attach", "no-such-job" })
    assert.equal(1, result.status)
    expect.contains(result.stderr, "no job 'no-such-job' of yours")
  end)
end)
