-- Slow checks on two test hosts, with the real launchers. scripts/check-full.sh runs them.
local crowd = require("hosts.crowd")
local expect = require("support.expect")
local network = require("hosts.network")
local process = require("support.process")

local MASTER, TORCHRUN = network.ADDRESSES[1], os.getenv("LOCKSTEP_TORCHRUN") or "torchrun"
local TOKEN = { LOCKSTEP_TOKEN = "the job's token" }

local DESCRIBE = crowd.PRELUDE .. [[
io.write(("rank %d of %d, local %d, sum %d\n"):format(dist.rank(), dist.world_size(), dist.local_rank(),
  dist.all_reduce(lk.tensor(dist.rank())):item()))
]]

local function expect_two_by_two(output)
  expect.contains(output, "rank 0 of 4, local 0, sum 6", "rank 1 of 4, local 1, sum 6", "rank 2 of 4, local 0, sum 6",
    "rank 3 of 4, local 1, sum 6")
end

local function has(program)
  return process.run({ "sh", "-c", 'command -v "$0"', program }).status == 0
end

local function on_hosts(title, program, body)
  it(title, function()
    local hosts <close> = network.open()
    if not hosts or not has(program) then
      return pending(hosts and program .. " is not installed" or "network namespaces cannot be made here")
    end
    local folder <close> = process.folder()
    body(hosts, folder)
  end)
end

--- Starts a launcher that takes torchrun's options on each host.
local function two_by_two(hosts, launcher, ...)
  local members = {}
  for index = 1, 2 do
    local words = { launcher[1], launcher[2], "--nnodes=2", "--node_rank=" .. index - 1, "--nproc_per_node=2",
      "--master_addr=" .. MASTER, "--master_port=29500", ... }
    words.env = TOKEN
    members[index] = hosts.place(words, index)
  end
  return crowd.run(members, 900)
end

local OWN = { process.lockstep, "run" }

describe("two hosts", function()
  on_hosts("train the demo to the result of one host", "sh", function(hosts)
    local demo = { "--device=cpu", "scripts/train/fashion_mnist.lua", "--epochs", "1" }
    local function figures(result)
      expect.contains(result.stdout, "on 4 cpu ranks", "identical weights")
      return { result.stdout:match("469/469[^\n]*loss (%S+)"), result.stdout:match("test accuracy (%S+)") }
    end
    local spread = figures(crowd.succeed(two_by_two(hosts, OWN, table.unpack(demo)))[1])
    assert(tonumber(spread[1]) < 0.5 and tonumber(spread[2]) > 0.8)
    local together = process.run({ process.lockstep, "run", "-n", 4, table.unpack(demo) }, { timeout = 900 })
    assert.same(figures(together), spread)
  end)

  for activity, statement in pairs({ communicate = "dist.all_reduce(t)", ["do not communicate"] = "lk.sleep(0.1)" }) do
    on_hosts("both report a cut link within 30 s, while their ranks " .. activity, "sh", function(hosts, folder)
      local results = two_by_two(hosts, OWN, "--device=cpu", folder.write("script.lua", crowd.PRELUDE .. [[
        local t = lk.zeros({ 100000 })
        for step = 1, 100000 do
          if step == 5 and dist.rank() == 0 then ]] .. crowd.NOW .. [[ os.execute("ip link set wire down") end
          ]] .. statement .. [[
        end
      ]]))
      for index, result in ipairs(results) do
        assert.equal(1, result.status)
        assert.matches(("rank [%s] failed: lost the link to its host[^\n]*\n$"):format(index == 1 and "23" or "01"),
          result.stderr)
        assert(result.ended - crowd.moment(results[1]) < 30)
      end
    end)
  end

  on_hosts("wait for a rank that is stopped for longer than a cut link takes to notice", "sh", function(hosts, folder)
    crowd.succeed(two_by_two(hosts, OWN, "--device=cpu", folder.write("script.lua", crowd.PRELUDE .. [[
      if dist.rank() == 2 then os.execute("kill -STOP $PPID; sleep 20; kill -CONT $PPID") end
      assert.equal(4, dist.all_reduce(lk.tensor(1)):item())
    ]])))
  end)

  on_hosts("meet in a file that both can see", "sh", function(hosts, folder)
    local script, members = folder.write("script.lua", [[
      local dist = require("lockstep").dist
      dist.init({ store = dist.FileStore(arg[1]), rank = tonumber(arg[2]), world_size = 4 })
    ]] .. DESCRIBE), {}
    for rank = 0, 3 do
      members[rank + 1] = hosts.place({ process.lockstep, script, folder.path .. "/store", rank, env = TOKEN },
        rank // 2 + 1)
    end
    local results = crowd.succeed(crowd.run(members))
    expect_two_by_two(results[1].stdout .. results[2].stdout .. results[3].stdout .. results[4].stdout)
  end)
end)

describe("torchrun", function()
  on_hosts("starts a job on one host", TORCHRUN, function(hosts, folder)
    local words = { TORCHRUN, "--no-python", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29500",
      process.lockstep, folder.write("script.lua", DESCRIBE) }
    expect.contains(process.run(hosts.place(words, 1)).output, "rank 0 of 2, local 0, sum 1",
      "rank 1 of 2, local 1, sum 1")
  end)

  on_hosts("starts a job on two", TORCHRUN, function(hosts, folder)
    local script = folder.write("script.lua", DESCRIBE)
    local results = two_by_two(hosts, { TORCHRUN, "--no-python" }, process.lockstep, script)
    crowd.succeed(results)
    expect_two_by_two(results[1].stdout .. results[2].stdout)
  end)
end)

describe("mpirun", function()
  local function mpirun(hosts, ...)
    return process.run(hosts.place({ "mpirun", "--allow-run-as-root", "--oversubscribe", ... }, 1), { env = TOKEN })
  end

  on_hosts("starts a job on one host", "mpirun", function(hosts, folder)
    expect.contains(mpirun(hosts, "-n", 2, process.lockstep, folder.write("script.lua", DESCRIBE)).output,
      "rank 0 of 2, local 0, sum 1", "rank 1 of 2, local 1, sum 1")
  end)

  on_hosts("starts a job on two, once it is told the master", "mpirun", function(hosts, folder)
    local remote_shell = folder.write("shell",
      ('#!/bin/sh\nshift\nexec ip netns exec %s sh -c "$*"\n'):format(hosts.names[2]))
    process.run({ "chmod", "+x", remote_shell })
    local function spread(variable)
      return mpirun(hosts, "--mca", "plm_rsh_agent", remote_shell, "-H", table.concat(network.ADDRESSES, ":2,") .. ":2",
        "-x", variable, "-x", "LOCKSTEP_TOKEN", process.lockstep, folder.write("script.lua", DESCRIBE)).output
    end
    expect.contains(spread("OTHER=1"), "-x MASTER_ADDR=HOST")
    expect_two_by_two(spread("MASTER_ADDR=" .. MASTER))
  end)
end)

describe("srun", function()
  -- The daemons are this check's own, and nothing outside its test hosts can reach them.
  local SETTINGS = [[
ClusterName=check
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
MpiDefault=none
SlurmdParameters=config_overrides
StateSaveLocation=FOLDER
SlurmdSpoolDir=FOLDER
SlurmctldPidFile=FOLDER/slurmctld.pid
SlurmdPidFile=FOLDER/slurmd.pid
SlurmctldLogFile=FOLDER/slurmctld.log
SlurmdLogFile=FOLDER/slurmd.log
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=ALL Default=YES
]]

  on_hosts("starts a job on one node", "slurmctld", function(hosts, folder)
    local env = { SLURM_CONF = folder.write("slurm.conf", (SETTINGS:gsub("FOLDER", folder.path))) }
    folder.write("cgroup.conf", "CgroupPlugin=cgroup/v1\n") -- v2 would not start without control groups
    local words = { "sh", "-c", 'slurmctld && slurmd -N localhost && srun -n 3 "$@"', "sh", process.lockstep,
      folder.write("script.lua", DESCRIBE) }
    expect.contains(process.run(hosts.place(words, 1), { env = env }).output, "rank 0 of 3, local 0, sum 3",
      "rank 1 of 3, local 1, sum 3", "rank 2 of 3, local 2, sum 3")
  end)
end)
