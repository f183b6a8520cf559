-- schedule: timed
local expect = require("support.expect")
local job = require("support.job")
local process = require("support.process")
local lk = require("lockstep")
local dist = lk.dist

describe("dist.fault #device", function()
  it("delays the chosen call of the chosen rank, and no other", function()
    local result = job.on_ranks(2, function(rank, _, device)
      local t = lk.ones({ 1 }, { device = device })
      dist.fault({ action = "delay", rank = 1, at = 3, seconds = 0.3 })
      dist.all_reduce(t)
      dist.all_reduce(t)
      local start = lk.time()
      dist.barrier()
      assert.is_true(rank == 0 or lk.time() - start >= 0.3)
      expect.equal({ 8 }, dist.all_reduce(t))
    end)
    assert.matches("^lockstep: injected fault: delay rank 1 before barrier at %S+faults_spec.lua:%d+\n$", result.stderr)
  end)
end)

describe("a fault", function()
  it("may count only one kind of call, and says if its turn never came", function()
    local result = job.on_ranks(2, function()
      dist.fault({ action = "kill", rank = 0, collective = "broadcast", at = 2 })
      dist.barrier()
      dist.broadcast(lk.ones({ 1 }))
      dist.barrier()
    end)
    expect.contains(result.stderr, "the fault that was to kill rank 0 never struck")
  end)

  it("is refused when it makes no sense", function()
    expect.raises(function() dist.fault() end, "fault: ", "a table")
    expect.raises(function() dist.fault({ rank = 0 }) end, '"kill", "stall", "delay"')
    expect.raises(function() dist.fault({ action = "kill", rank = 1 }) end, "rank must be from 0 to 0")
    expect.raises(function() dist.fault({ action = "kill", rank = 0, at = 0 }) end, "at must be a positive integer")
    expect.raises(function() dist.fault({ action = "delay", rank = 0 }) end, "a delay needs seconds")
  end)
end)

--- Ends in a barrier, so that every fault leaves somebody waiting. arg: a folder, a seed, and a misdeed's terms.
local SCRIPT = [[
  local lk = require("lockstep")
  local dist, rank, world = lk.dist, lk.dist.rank(), lk.dist.world_size()
  local child = io.popen("echo $$; exec sleep 100")
  io.open(arg[1] .. "/" .. rank, "w"):write(io.open("/proc/self/stat"):read("n"), " ", child:read("l")):close()
  dist.barrier()
  dist.init({ timeout = tonumber(arg[6]) })
  math.randomseed(tonumber(arg[2]))
  local calls = { dist.all_reduce, dist.broadcast, dist.all_gather, dist.reduce_scatter, dist.all_to_all, dist.reduce }
  for step = 2, 30 do
    local t, call, async = lk.ones({ world * math.random(30000) }), calls[math.random(#calls)], math.random(3) == 1
    if rank == tonumber(arg[4]) and step == tonumber(arg[5]) then
      if arg[3] == "raise" then error("the injected error") end
      if arg[3] == "exit" or arg[3] == "finish" then os.exit(arg[3] == "exit" and 3 or 0) end
      if arg[3] == "mismatch" then t = t:to("float64") end
    end
    local result = call(t, { async = async })
    if async and step % 2 == 0 then result:wait() end
  end
  dist.barrier()
  os.exit(0)
]]

local VERDICTS = {
  kill = "lockstep: rank %d died: killed by signal 9",
  stall = "timeout: waited more than 0.5 s for rank %d:",
  delay = "injected fault: delay rank %d",
  raise = "lockstep: rank %d failed: ",
  exit = "lockstep: rank %d exited with status 3",
  finish = "lockstep: rank %d finished too soon",
  mismatch = "\n  rank %d: ",
}
local KINDS = { "kill", "stall", "delay", "raise", "exit", "finish", "mismatch" }

describe("a job with a random fault", function()
  for seed = 1, tonumber(os.getenv("LOCKSTEP_TEST_FAULT_RUNS") or 20) do
    it("ends, leaves nothing and names the culprit, with seed " .. seed, function()
      math.randomseed(seed)
      local kind, world = KINDS[seed % #KINDS + 1], math.random(3, 6)
      local culprit, at = math.random(0, world - 1), math.random(2, 30)
      local fault = ("%s:rank=%d,at=%d%s"):format(kind, culprit, at, kind == "delay" and ",seconds=0.3" or "")
      local folder <close> = process.folder()
      local result = job.run(world, SCRIPT, {
        flags = (kind == "kill" or kind == "stall" or kind == "delay") and { "--fault", fault } or {},
        args = { folder.path, seed, kind, culprit, at, kind == "stall" and 0.5 or 600 },
        env = { LOCKSTEP_COMM_THREAD = math.random(0, 1) },
        timeout = 30,
      })
      assert.equal(kind == "delay" and 0 or 1, result.status, result.output)
      local last_block = ("\n" .. result.stderr):match(".*\n(lockstep: .*)$")
      expect.contains(last_block, VERDICTS[kind]:format(culprit))
      if kind == "mismatch" then
        assert.matches(("\n  rank %d: [%%a_]+%%(float64"):format(culprit), last_block)
      end
      local pids = {}
      for rank = 0, world - 1 do
        for pid in process.read_file(folder.path .. "/" .. rank):gmatch("%d+") do
          pids[#pids + 1] = pid
        end
      end
      assert.same({ 2 * world, {} }, { #pids, process.survivors(pids, 5) })
    end)
  end
end)
