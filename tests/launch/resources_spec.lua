local needs = require("support.needs")
local process = require("support.process")

local THREADS = "print(require('lockstep').get_num_threads())"

local function threads(line)
  local result = process.shell("unset OMP_NUM_THREADS OMP_THREAD_LIMIT; " .. line, THREADS)
  assert.equal(0, result.status, result.output)
  return tonumber(result.stdout:match("(%d+)\n$"))
end

--- The line, in a mount namespace of its own with a small, empty file system over that folder.
local function over(folder, line)
  return ("unshare -rm sh -c 'mount -t tmpfs -o size=64k none %s && %s'"):format(folder, line)
end

local can_mount = process.shell(over("/dev/shm", "true"), "").status == 0
local it_with_mounts = needs(it, pending, can_mount, "needs mount namespaces")

describe("a limit on the size of files", function()
  it("is named when it keeps the ranks from sharing memory", function()
    local result = process.shell("ulimit -f 8; lockstep run --device cpu -n 2 s.lua", "")
    assert.equal(1, result.status)
    assert.matches("shared memory needs %d+ bytes, but `ulimit %-f` allows", result.stderr)
  end)
end)

describe("the ranks' threads", function()
  it("share the cores of the affinity mask, unless OMP_NUM_THREADS is set", function()
    local cores, first = threads("lockstep run s.lua"), process.read_file("/proc/self/status"):match("_list:%s*(%d+)")
    for _, ranks in ipairs({ 2, 3 }) do
      assert.is_true(ranks * threads(("lockstep run --device cpu -n %d s.lua"):format(ranks)) <= math.max(cores, ranks))
    end
    assert.equal(1, threads(("taskset -c %d lockstep run s.lua"):format(first)))
    assert.equal(3, threads("OMP_NUM_THREADS=3 lockstep run --device cpu -n 2 s.lua"))
  end)

  it_with_mounts("stay within a cgroup's quota", function()
    local cores = tonumber(process.shell("env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc", "").stdout)
    local unified = process.read_file("/proc/self/cgroup"):find("%f[%d]0::")
    local function with_quota(unified_quota, quota)
      local files = unified and "echo %s 1000 >cpu.max" or
        "mkdir cpu && echo %s >cpu/cpu.cfs_quota_us && echo 1000 >cpu/cpu.cfs_period_us"
      return threads(over("/sys/fs/cgroup",
        ("(cd /sys/fs/cgroup && %s) && lockstep run s.lua"):format(files:format(unified and unified_quota or quota))))
    end
    assert.same({ 1, cores }, { with_quota(1500, 1500), with_quota("max", -1) })
  end)
end)

describe("a small /dev/shm", function()
  it_with_mounts("is enough for a large collective", function()
    local result = process.shell(over("/dev/shm", "lockstep run --device cpu -n 2 s.lua"), [[
      local lk = require("lockstep")
      assert(lk.dist.all_reduce(lk.ones({ 20 << 20 })):eq(2):all())
    ]])
    assert.same({ 0, "" }, { result.status, result.output })
  end)
end)
