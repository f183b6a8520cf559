-- The secret that guards a job's sockets when LOCKSTEP_TOKEN is not set.
local crowd = require("hosts.crowd")
local expect = require("support.expect")
local needs = require("support.needs")
local network = require("hosts.network")
local process = require("support.process")

local across = needs(it, pending, crowd.has_gloo, "Lockstep was built without Gloo")

local SUM = "print(dist.all_reduce(lk.tensor(1)):item())"

local function with_homes(...)
  local homes = { ... }
  return function(member, node)
    member.env.LOCKSTEP_TOKEN, member.env.HOME = "", homes[node + 1] or homes[1]
    table.move({ "--timeout", #homes > 1 and 1 or 60 }, 1, 2, #member + 1, member)
  end
end

describe("a job with no LOCKSTEP_TOKEN", function()
  across("makes one private secret in a home that its hosts share, and keeps it", function()
    local home <close> = process.folder()
    local path = home.path .. "/.lockstep/token"
    local results = crowd.succeed(crowd.on_hosts(3, 2, SUM, with_homes(home.path)))
    expect.contains(results[3].stdout, "[5] 6")
    assert.equal("", results[1].stderr)
    local secret = process.read_file(path)
    assert.matches("^" .. ("%x"):rep(64) .. "\n$", secret)
    assert.equal("700 .\n600 token\n",
      process.run({ "sh", "-c", 'stat -c "%a %n" . *' }, { cwd = home.path .. "/.lockstep" }).stdout)
    crowd.succeed(crowd.on_hosts(2, 1, SUM, function(member, node)
      member.env.HOME, member.env.LOCKSTEP_TOKEN = home.path, node == 0 and "" or secret:sub(1, -2)
    end))
    assert.equal(secret, process.read_file(path))
  end)

  across("turns away a host with another home, and both say what to do", function()
    local first <close> = process.folder()
    local second = first.path .. "/other"
    process.run({ "mkdir", second })
    local results = crowd.on_hosts(2, 1, SUM, with_homes(first.path, second))
    assert.same({ 1, 1, "" }, { results[1].status, results[2].status, results[1].stdout })
    expect.contains(results[1].stderr, "did not come", "another secret")
    expect.contains(results[2].stderr, "LOCKSTEP_TOKEN", second .. "/.lockstep/token", "Copy")
  end)

  it("refuses a secret that others can read or that is empty, and makes none for a job of one host", function()
    local result = process.shell([[
      export HOME=$PWD LOCKSTEP_TOKEN=
      echo 'require("lockstep").dist.barrier()' >one.lua; lockstep run -n 2 --device cpu one.lua; ls -A
      mkdir .lockstep; echo secret >.lockstep/token; chmod 644 .lockstep/token; lockstep s.lua
      echo >.lockstep/token; chmod 600 .lockstep/token; lockstep s.lua
      printf 'secret\r\n' >.lockstep/token; lockstep s.lua; HOME=/dev/null lockstep s.lua
    ]], 'require("lockstep").dist.TCPStore("127.0.0.1", 0, { is_master = true }) print("open")')
    assert.equal("one.lua\ns.lua\nopen\nopen\n", result.stdout)
    expect.contains(result.stderr, "its mode is 0644", "chmod 600", "must hold a secret")
  end)

  across("listens beyond loopback only with a secret", function()
    local hosts <close> = network.open()
    if not hosts then
      return pending("this needs root, to make network namespaces")
    end
    local home <close> = process.folder()
    local function run(path)
      local script, members = home.write("script.lua", crowd.PRELUDE .. SUM), {}
      for node = 0, 1 do
        members[node + 1] = hosts.place({
          process.lockstep, "run", "--device", "cpu", "--nnodes", 2, "--node-rank", node,
          "--master-addr", network.ADDRESSES[1], script,
        }, node + 1)
        members[node + 1].env = { HOME = path, LOCKSTEP_TOKEN = "" }
      end
      return crowd.run(members)
    end
    expect.contains(crowd.succeed(run(home.path))[2].stdout, "[1] 2")
    for _, result in ipairs(run("/dev/null")) do
      assert.equal(1, result.status)
      expect.contains(result.stderr, "needs a secret", "cannot make /dev/null/.lockstep/token", "LOCKSTEP_TOKEN")
    end
  end)
end)

describe("a connection of Gloo's", function()
  across("carries no tensor unless its other end has the secret", function()
    local results = crowd.on_hosts(2, 1, [[
      if dist.rank() == 1 then require("lockstep.core").set_variable("LOCKSTEP_TOKEN", "another") end
    ]] .. SUM)
    for _, result in ipairs(results) do
      assert.same({ 1, "" }, { result.status, result.stdout })
      expect.contains(result.stderr, "does not have this job's secret")
    end
  end)
end)
