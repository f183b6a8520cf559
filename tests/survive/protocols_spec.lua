-- Damaged messages on each of Lockstep's sockets. Every server is one that the spec starts, on loopback or on a private
-- socket.
local core = require("lockstep.core")
local crowd = require("hosts.crowd")
local dialogue = require("support.dialogue")
local effort = require("survive.effort")
local errors = require("lockstep.errors")
local native = require("support.native")
local noise = require("survive.protocols.noise")
local process = require("support.process")
local scratch = require("survive.scratch")
local serialise = require("lockstep.dist.serialise")

local pick = noise.pick

describe("damaged messages", function()
  local folder, env, obstacle
  setup(function()
    folder = process.folder()
    env, obstacle = native.environment("survive/protocols/tap", folder)
  end)

  teardown(function()
    local _ <close> = folder
  end)

  local function with_tap(title, share, round, needs_gloo)
    it(title, function()
      if not env then
        return pending(obstacle)
      elseif needs_gloo and not crowd.has_gloo then
        return pending("this needs Gloo")
      end
      effort.rounds(share, round)
    end)
  end

  with_tap("to a store disturb no other client, and from one are errors", 0.05, function(seed)
    scratch.succeed(1, "protocols/store", { args = { seed, effort.is_long and 300 or 40 }, env = env })
  end)

  with_tap("between a rank and its launcher end the job only if they tell of a failure", 0.03, function(seed)
    math.randomseed(seed)
    local more = { LOCKSTEP_TEST_ORDERS = noise.bytes(300):gsub("\0", "a") .. "ar" }
    for name, value in pairs(env) do
      more[name] = value
    end
    scratch.succeed(2, "protocols/control", { args = { seed }, env = more })
    local result = scratch.run(2, "protocols/control", { args = { seed, "fails" }, env = more })
    assert.equal(1, result.status)
    assert.matches("lockstep: ranks? [%d-]+ failed", result.stderr)
    assert.is_nil(result.stderr:find("killed by signal"))
  end)

  -- The first call makes every connection that the job needs, and after it the ranks can make no other.
  local LINKED = [[
    local tap, seed = require("support.native").load("tap"), %d
    dist.init({ timeout = 1.5 })
    dist.all_reduce(lk.ones({ 3 }))
    dist.barrier()
    tap.forbid_connections()
    dist.barrier()
    tap.garble(seed, dist.rank() == seed %% 2 and 4 or 0)
    for step = 1, 100 do
      assert(dist.all_reduce(lk.full({ 2, 3 }, step)):eq(2 * step):all(), "A WRONG SUM")
      assert(lk.equal(dist.all_gather(lk.full({ 1 + dist.rank() }, step)), lk.full({ 3 }, step)), "A WRONG GATHER")
    end
  ]]

  with_tap("between hosts give right results, or stop the job with a report", 0.12, function(seed)
    local results = crowd.on_hosts(2, 1, LINKED:format(seed), function(member)
      for name, value in pairs(env) do
        member.env[name] = value
      end
    end)
    for _, result in ipairs(results) do
      assert(result.status == 0 or result.status == 1 and crowd.last_block(result):find("rank"), result.output)
      assert(not result.output:find("A WRONG") and not result.output:find("killed by signal"), result.output)
    end
  end, true)
end)

describe("damaged messages to a rank's shell socket", function()
  local SCRIPT = [[
    local lk = require("lockstep")
    local model, steps = lk.nn.DDP(lk.nn.Linear(2, 2)), 0
    local optimizer = lk.optim.SGD(model:parameters())
    print("started")
    while not io.open("flag") do
      model(lk.ones({ 2 })):sum():backward()
      optimizer:step()
      lk.sleep(1e-3)
    end
    print("ended")
  ]]
  local FIELDS = { "id", "source", "path", "name", "first", "by", "step", "call", "seconds", "reason", "in_wait" }
  local VALUES = { 0, 1, -1, 1 << 50, 0 / 0, 1e-3, true, false, "", "model", "steps + 1", "(", {}, { "model", 1 } }

  --- All that a rank answers, but for the one whose purpose is to end it.
  local function verbs()
    local library, found = errors.library_source:sub(2), { "run", "cancel", "nonsense" }
    local source = process.read_file(library .. "shell/agent/rank.lua")
      .. process.read_file(library .. "shell/agent/queries/init.lua")
    for holder, verb in source:gmatch("\nfunction (%l+)%.([%l_]+)") do
      found[#found + 1] = holder ~= "rank" and verb ~= "exit" and verb or nil
    end
    return found
  end

  local function message(known)
    local request = { verb = pick(known) }
    for _ = 1, math.random(0, 6) do
      request[pick(FIELDS)] = pick(VALUES)
    end
    local bytes = serialise.encode(math.random(20) == 1 and pick(VALUES) or request)
    return pick({ bytes, bytes, noise.damage(bytes), noise.damage(bytes), noise.bytes(20), ("{"):rep(5000) })
  end

  --- Sends many, and waits for the answer to one that is sound. False if the rank has not seen the last prompt leave.
  local function visit(name, known)
    local wire, deadline = assert(core.connect(name)), core.time() + 60
    for _ = 1, 60 do
      wire:send(math.random(30) == 1 and pick({ "listeners", "place", "output", "busy" }) or "message", message(known))
    end
    wire:send("message", serialise.encode({ verb = "status", id = 77 }))
    local kind, body
    repeat
      assert(core.time() < deadline, "the rank has stopped answering")
      kind, body = wire:receive()
      local _ = kind or core.await_wires({ wire }, 0.1)
      assert(kind ~= "closed", "the rank hung up")
    until kind == "busy" or kind == "message" and serialise.decode(body).id == 77
    wire:close()
    return kind == "message"
  end

  it("leave its script running", function()
    effort.rounds(0.05, function(seed)
      math.randomseed(seed)
      local rank <close> = dialogue("lockstep s.lua", { script = SCRIPT })
      rank:expect("started")
      local name, known, visits = ("%s%d/%d"):format(core.port_prefix, rank:pid(), rank:pid()), verbs(), 0
      while visits < 15 do
        local visited, result = pcall(visit, name, known)
        assert(visited, ("%s:\n%s"):format(result, rank:output():sub(-2000)))
        visits = visits + (result and 1 or 0)
      end
      rank.folder.write("flag", "")
      rank:expect("ended")
      assert(rank:finish() == 0, rank:output():sub(-2000))
    end)
  end)
end)
