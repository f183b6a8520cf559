-- What a job must not lose in silence: its GPUs, the place where a rank was killed, its output, and earlier files.
local crowd = require("hosts.crowd")
local expect = require("support.expect")
local job = require("support.job")
local needs = require("support.needs")
local process = require("support.process")

local RUN = "lockstep run -n 2 --device cpu "

describe("a CUDA plug-in that does not load", function()
  local DEVICE = 'print(require("lockstep").dist.device())'

  it("is an error, unless the CPU was chosen or the GPUs are hidden", function()
    local result = process.shell([[
      unset CUDA_VISIBLE_DEVICES
      for way in "run" "run -n auto" ""; do lockstep $way s.lua; echo $?; done
      lockstep run --device cpu s.lua; CUDA_VISIBLE_DEVICES= lockstep s.lua; CUDA_VISIBLE_DEVICES=-1 lockstep run s.lua
    ]], DEVICE, { env = { LOCKSTEP_CUDA_PLUGIN = "/no/such.so" } })
    assert.equal("1\n1\n1\ncpu\ncpu\ncpu\n", result.stdout)
    assert.equal(3, select(2, result.stderr:gsub("did not load: /no/such.so[^\n]*%-%-device cpu", "")))
  end)

  it("is an error where the driver has a GPU, and none where it has not", function()
    if process.run({ "sh", "-c", "command -v cc" }).status ~= 0 then
      return pending("this needs a C compiler")
    end
    local result = process.shell([[
      unset CUDA_VISIBLE_DEVICES LOCKSTEP_CUDA_PLUGIN
      for answer in 0 100; do
        echo "int cuInit(unsigned flags) { return $answer; }" | cc -shared -fPIC -xc - -o libcuda.so.1
        LD_LIBRARY_PATH=$PWD lockstep run s.lua; echo $?
      done
    ]], DEVICE)
    assert.equal("1\ncpu\n0\n", result.stdout)
    expect.contains(result.stderr, 'device "cuda" is not available', "--device cpu")
  end)
end)

describe("a rank that is killed", function()
  local TRAINING = [[
    local lk = require("lockstep")
    local weight = lk.nn.Parameter(lk.ones({ 3 }, { device = lk.dist.device() }))
    local first, second = lk.optim.SGD({ weight }, { lr = 0.1 }), lk.optim.SGD({ weight }, { lr = 0.1 })
    for step = 1, 9 do
      weight:sum():backward()
      lk.dist.all_reduce(weight.grad)
      if step == 4 and lk.dist.rank() == 1 then os.execute("kill -KILL $PPID") end
      first:step() second:step()
    end]]

  it("is shown with its line, step and last collective #device", function()
    expect.contains(crowd.last_block(job.run(2, TRAINING)), "rank 1 died: killed by signal 9",
      "script.lua:6, in step 4 (after optimizer step 3", "last collective: all_reduce(float32 [3]")
  end)

  needs(it, pending, crowd.has_gloo, "Lockstep was built without Gloo")("is shown so on other hosts too", function()
    for _, result in ipairs(crowd.on_hosts(2, 1, TRAINING)) do
      expect.contains(crowd.last_block(result), "rank 1", "script.lua:11, in step 4", "last collective: all_reduce(")
    end
  end)
end)

describe("Ctrl-Z", function()
  it("stops the ranks with the launcher, and the pause counts toward no timeout", function()
    local result = process.shell([[
      stopped() { grep -qs ') T' /proc/$1/stat; }
      setsid ]] .. RUN .. [[--slow-after 1.5 s.lua & launcher=$!
      until [ -s 0.pid ] && [ -s 1.pid ]; do sleep 0.01; done
      kill -TSTP $launcher
      until stopped $launcher && stopped $(cat 0.pid) && stopped $(cat 1.pid); do sleep 0.01; done
      sleep 2.2; touch go; kill -CONT $launcher; wait $launcher; echo $?
    ]], [[
      local lk = require("lockstep")
      lk.dist.barrier()
      lk.dist.init({ timeout = 2 })
      local work = lk.dist.rank() == 0 and lk.dist.barrier({ async = true })
      if not work then lk.sleep(0.1) end
      io.open(lk.dist.rank() .. ".pid", "w"):write(io.open("/proc/self/stat"):read("n")):close()
      if work then return work:wait() end
      repeat lk.sleep(0.1) until io.open("go")
      lk.sleep(0.1)
      lk.dist.barrier()
    ]])
    assert.equal("0\n", result.output)
  end)
end)

describe("output to a full disk", function()
  it("is reported, and the status is 1", function()
    local result = process.shell(([[
      @ s.lua >/dev/full; echo $?; lockstep s.lua >/dev/full; echo $?; @ s.lua 2>/dev/full >/dev/null; echo $?
      ln -s /dev/full rank-1.log; @ --log-dir . s.lua >/dev/null; echo $?
    ]]):gsub("@", RUN), [[print("a result") io.stderr:write("a remark\n")]])
    assert.equal("1\n1\n1\n1\n", result.stdout)
    assert.equal(2,
      select(2, result.stderr:gsub("cannot write standard output, so some of it is lost: [^\n]*No space", "")))
  end)
end)

describe("the launcher's files", function()
  it("keep earlier logs and traces, and never replace anything else", function()
    local folder <close> = process.folder()
    local result = process.shell(([[
      for run in one two three; do @ --log-dir logs --trace trace.json s.lua $run >/dev/null; done
      cat logs/rank-1.log.1 logs/rank-1.log.2 logs/rank-1.log; @ --trace s.lua s.lua; echo $?; cat s.lua
    ]]):gsub("@", RUN), "print(...)", { folder = folder })
    assert.equal("one\ntwo\nthree\n1\nprint(...)", result.stdout)
    expect.contains(result.stderr, "--trace would overwrite s.lua")
    for _, name in ipairs({ "trace.json", "trace.json.1", "trace.json.2" }) do
      assert.is_table(require("lockstep.json").read(folder.path .. "/" .. name).traceEvents)
    end
  end)
end)
