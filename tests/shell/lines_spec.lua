local expect = require("support.expect")
local process = require("support.process")
local target = require("support.target")

local FLAGS = table.concat(target.run_flags, " ")

local function shell(ranks, input, script, folder)
  local line = ("lockstep shell -n %d %s %s <<'END_OF_INPUT'\n%s\nEND_OF_INPUT")
    :format(ranks, FLAGS, script and "s.lua" or "", input)
  return process.shell(line, script or "", { folder = folder })
end

local function expect_answers(ranks, input, output, script)
  local result = shell(ranks, input, script)
  assert.equal(output, result.output)
  return result.status
end

describe("the shell", function()
  it("runs a line on every rank, and folds equal answers above the outliers", function()
    assert.equal(0, expect_answers(4,
      "world\nrank // 3\n@1,3 x = 5\nx\nrank > 0, 'a'\n:on 2-3\nrank\n:on all\nprint('hi')",
      "[0-3] 4\n[0-2] 0\n[3] 1\n[0,2] nil\n[1,3] 5\n[1-3] true\ta\n[0] false\ta\n[2] 2\n[3] 3\n[0-3] hi\n"))
  end)

  it("is the whole program's default, with one rank", function()
    local result = process.run({ process.lockstep }, { input = "rank, world, F.relu == lk.relu, nn == lk.nn" })
    assert.same({ 0, "[0] 0\t1\ttrue\ttrue\n" }, { result.status, result.output })
  end)

  it("keeps locals as variables, and reads statements of several lines", function()
    expect_answers(2, [[
local n, limit <const> = rank, 10
local function bump()
  n = n + limit
end
bump() bump()
n = n + 1
bump()
n, _G.n
limit = 3
1 +
  2]], "[0] 31\tnil\n[1] 32\tnil\n[0-1] prompt:1: attempt to assign to const variable 'limit'\n[0-1] 3\n")
  end)

  it("survives every error, and then exits with 1", function()
    local result = shell(3, "error('no')\n@1 nil + 1\nx = = 2\nerror({ code = 4 })\ncoroutine.yield()\n@7 1\n"
      .. ":rnaks\n:diff\nlocal function f() return 1 + f() end f()\n'alive'\nif true then")
    assert.equal(1, result.status)
    expect.contains(result.stdout, "[0-2] prompt:1: no\n[1] prompt:1: attempt to perform", "unexpected symbol",
      "[0-2] { code = 4 }", "attempt to yield", "there is no rank 7", "did you mean :ranks",
      "the command is :diff EXPR",
      "stack overflow", "[0-2] alive", "'end' expected")
  end)

  it("prints tables, modules and functions compactly, with no addresses", function()
    expect_answers(2, "t = { 1, 'two', a = { b = lk.zeros{ 3, 3 } }, [5.5] = print }; t.t = t\nt\n"
      .. "lk.manual_seed(0)\nnn.Linear(2, 3)",
      '[0-1] { 1, "two", a = { b = tensor(float32 [3, 3]) }, t = <cycle>, [5.5] = function }\n'
      .. "[0-1] Linear(2, 3)\n")
  end)

  it("prints an optimizer's settings, and not its workings", function()
    expect_answers(2, "optim.SGD({ lk.zeros{ 2 } }, { lr = 0.5 })",
      "[0-1] Optimizer { { dampening = 0, lr = 0.5, momentum = 0, nesterov = false, params = 1, weight_decay = 0 } }\n")
  end)

  it("stays readable at 64 ranks", function()
    local lines = shell(64, "world\nrank == 17\nrank").stdout
    expect.contains(lines, "[0-63] 64\n[0-16,18-63] false\n[17] true\n[0] 0\n", "[16-63] have other answers")
    assert.equal(20, select(2, lines:gsub("\n", "")))
  end)

  it("runs a script first, and keeps its locals", function()
    for _, ending in ipairs({ "", "return 1" }) do
      local result = shell(2, "seen, twice(), arg[0]",
        "#!lockstep\nlocal seen = 4\nlocal function twice() return 2 * seen end\n"
        .. ending)
      assert.same({ 0, "[0-1] 4\t8\ts.lua\n" }, { result.status, result.output })
    end
  end)

  it("stops at a script's breakpoint and at its error", function()
    local result = shell(2, "i\n:continue\ni\n:continue\nlast",
      "for i = 1, 2 do\n require('lockstep').breakpoint()\nend\n"
      .. "local last = 3\nerror('late')")
    expect.contains(result.stdout, "[0-1] breakpoint at s.lua:2", "[0-1] 1\n", "[0-1] 2\n", "s.lua:5: late",
      "[0-1] 3\n")
    assert.equal(1, result.status)
  end)

  it("stops at a breakpoint in a typed line", function()
    expect_answers(2, "function f(k) lk.breakpoint() return k end\nf(rank)\nk = k + 5\n:continue",
      "[0-1] breakpoint at prompt:1: in the function from line 1\n[0] 5\n[1] 6\n")
  end)
end)

describe("the shell #device", function()
  it("folds tensors by content, not by their digits or their GPU", function()
    local result = shell(3, "x = lk.ones({ 2 }, { device = dist.device() })\nx\nx + (rank == 2 and 1e-6 or 0)\n"
      .. "big = lk.zeros({ 5000 }); big[2500] = rank // 2; return { big }")
    assert.matches("^%[0%-2%] tensor%b()\n%[0%-1%] tensor%b()\n%[2%] tensor[^\n]*\n"
      .. "%[0%-1%] %b{}\n%[2%] %b{}  %(differs in what",
      result.stdout)
  end)

  it("says who waits for whom, and lets the others complete the call", function()
    local result = shell(3, "x = lk.tensor(rank + 1, { device = dist.device() })\ndist.all_reduce(x * 0):item()\n"
      .. "@0 dist.all_reduce(x):item()\nrank\n:ranks\n@1 dist.all_reduce(x):item()\n@2 dist.all_reduce(x):item()")
    expect.contains(result.stdout, "[0] waiting for ranks 1-2 in all_reduce(float32 []", "[0] 0\n[1] 1\n",
      "] at the prompt; ", "[0-1] waiting for rank 2 in all_reduce", "[0-2] 6.0\n")
    assert.equal(0, result.status)
  end)

  it("names the call even if it is the first, which connects the GPUs", function()
    local result = shell(2, "@0 dist.all_reduce(lk.ones({}, { device = dist.device() }))")
    assert.matches("^%[0%] waiting for rank 1 in [^\n]*all_reduce", result.stdout)
  end)

  it("works on after a cancel, a mismatch, a cycle and a stray send", function()
    local result = shell(3, [[
x = lk.ones({ 2 }, { device = dist.device() })
function sum() return dist.all_reduce(x:clone()):sum():item() end
@0,2 dist.all_reduce(x)
:cancel
sum()
dist.all_reduce(x, { op = rank == 0 and "max" or "sum" })
sum() + 1
@0-1 dist.recv(x, 1 - rank)
:cancel
sum() + 2
@0 dist.send(x, 1)
@1 dist.recv(x[1], 0)
@0-1 (rank == 0 and dist.send or dist.recv)(x, 1 - rank) and nil
sum() + 3]])
    expect.contains(result.stdout, "[0,2] prompt:1: all_reduce: cancelled\n[0-2] 6.0\n", "collective mismatch",
      "[0-2] 7.0",
      "[0] waiting for rank 1 in recv", "[0-2] 8.0", "[0-2] 9.0")
  end)

  it("trains on after a backward that one rank began alone", function()
    local result = shell(2, [[
ddp = nn.DDP(nn.Linear(1, 1, { bias = false }):to(dist.device()))
opt = optim.SGD(ddp:parameters(), { lr = 1 })
function step() opt:zero_grad() ddp(lk.ones({ 1 }, { device = dist.device() }) + 2 * rank):backward() opt:step() end
step()
before = ddp.module.weight:item()
@1 step()
:cancel
step()
math.floor(before - ddp.module.weight:item() + 0.5)
:diff ddp]])
    expect.contains(result.stdout, "[1] waiting for rank 0 in all_reduce", "bucket 1",
      "[0-1] 2\nddp is the same on ranks 0-1")
  end)

  it("cancels an async call that the others never made", function()
    expect_answers(2, "@0 work = dist.barrier{ async = true }\n:cancel\n"
      .. "dist.all_reduce(lk.ones({}, { device = dist.device() })):item()", "No rank is waiting.\n[0-1] 2.0\n")
  end)

  it("cancels what still waits at the end of input", function()
    local result = shell(2, "@1 dist.barrier()")
    assert.equal(1, result.status)
    expect.contains(result.stdout, "barrier: cancelled")
  end)

  it("finds the first difference between ranks", function()
    local result = shell(3, [[
lk.manual_seed(0); model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3)):to(dist.device())
:diff model
model(lk.full({ 2 }, rank // 2, { device = dist.device() })):sum():backward()
:diff model
@1 model[2].weight:detach()[{ 3, 1 }]:add_(0.25); model[2].bias:detach()[1] = 0 / 0
:diff model
:diff { lr = 0.1, shape = lk.ones{ 1 + rank // 2 } }]])
    expect.contains(result.stdout, "model is the same on ranks 0-2 (4 values compared)\nmodel.0.weight.grad differs",
      "model.1.weight differs between ranks\n[0,2] float32 [3, 2]\n",
      "[1] differs in 1 of 6 elements, by at most 0.25 at { 3, 1 }",
      "NaN in model.1.bias", "[0-1] float32 [1]\n[2] float32 [2]")
  end)

  it("shows a wrapper's buckets", function()
    local result = shell(2, [[
net = nn.Module(); net.a, net.b = nn.Linear(1, 1, { bias = false }), nn.Linear(1, 1, { bias = false })
function net:forward(name) return self[name](lk.ones({ 1 }, { device = dist.device() })) end
ddp = nn.DDP(net:to(dist.device()), { find_unused_parameters = true })
ddp("a"):backward()
@1 ddp.module("b"):backward()
:buckets ddp
:buckets net]])
    expect.contains(result.stdout, "[0] bucket 1, 8 B\n      reduced: a.weight\n      missing: b.weight\n",
      "ready: b.weight", "2 ranks: a.weight", "0 ranks: b.weight", "net is not a DDP wrapper")
  end)
end)

describe(":save", function()
  local LINES = [[
local x = lk.rand{ 2 } + base
slip(
)
@1 dist.barrier()
:cancel
@0 dist.all_reduce(x)
@1 dist.all_reduce(x)
("%.6f"):format(x:sum():item() + math.random())]]

  it("writes a script that run and repro replay, with the same random numbers", function()
    local folder <close> = process.folder()
    local typed = shell(2, LINES .. "\n:save saved.lua", "local base = 10", folder).stdout
    local replayed = process.shell("lockstep run -n 2 --device cpu saved.lua", "local base = 10", { folder = folder })
    assert.equal(0, replayed.status)
    expect.contains(replayed.stdout, typed:match("%[0%] 4%d%.%d+\n"), typed:match("%[1%] 4%d%.%d+\n"))
    assert.equal(0, process.shell("lockstep repro saved.lua", "local base = 10", { folder = folder }).status)
    expect.contains(process.shell("lockstep saved.lua", "", { folder = folder }).stderr, "typed on 2 ranks")
  end)

  it("replaces an earlier save, but no other file", function()
    local folder <close> = process.folder()
    local script = folder.write("train.lua", "print(1)")
    local result = shell(1, "1\n:save saved.lua\n'again'\n:save saved.lua\n:save train.lua", nil, folder)
    expect.contains(result.output, "train.lua exists, and :save did not write it")
    expect.contains(process.read_file(folder.path .. "/saved.lua"), "'again'")
    assert.equal("print(1)", process.read_file(script))
  end)

  it("makes a failure of the last line the reproduction's fault", function()
    local folder <close> = process.folder()
    shell(2, "x = lk.ones{ 2 + rank }\ndist.all_reduce(x)\n:save bug.lua\n:save no/such/folder", nil, folder)
    local result = process.shell("lockstep repro bug.lua", "", { folder = folder })
    assert.equal(0, result.status)
    expect.contains(result.stdout, "failed as expected", "collective mismatch", "Reproduced.")
  end)
end)
