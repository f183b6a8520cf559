-- What else may come to a job's port. The port is the spec's own, on loopback.
local crowd = require("hosts.crowd")
local expect = require("support.expect")
local lk = require("lockstep")
local process = require("support.process")

-- A crowd that stays silent, a request of another protocol, a length of 4 GiB, an answer that is cut short, one of
-- the right form, and a flood. It ends by checking that the server hung up on each that spoke.
local VISITS = [[
port=/dev/tcp/127.0.0.1/$1
for i in $(seq 100); do exec {silent}<>$port || exit 1; done
exec {cut}<>$port; printf '2DKL\x40\0\0\0short' >&$cut
for bytes in 'GET / HTTP/1.0\r\n\r\n' '2DKL\xff\xff\xff\xff' "2DKL\x40\x00\x00\x00$(printf '%064d' 0)"; do
  exec {visit}<>$port; printf "$bytes" >&$visit
  timeout 5 cat <&$visit >/dev/null 2>&1; [ $? != 124 ] || exit 2
done
(head -c 20000000 /dev/zero | tr '\0' '\377' >$port) 2>/dev/null
"${@:2}"
]]

local function with_bash(title, body)
  it(title, function()
    if not crowd.has_gloo or process.run({ "sh", "-c", "command -v bash" }).status ~= 0 then
      return pending("this needs bash, and Gloo")
    end
    local folder <close> = process.folder()
    body(folder, folder.write("visits", VISITS))
  end)
end

describe("the store's port", function()
  it("refuses another token or none, and goes on serving", function()
    local folder <close> = process.folder()
    local script, port = folder.write("script.lua", crowd.PRELUDE .. [[
      local store = dist.TCPStore("127.0.0.1", tonumber(arg[1]), { is_master = arg[2] == "master" })
      if arg[2] == "master" then store:get("friend") print(store:num_keys()) else store:set(arg[2], "here") end
    ]]), crowd.free_port()
    local function member(name, token, delay)
      return { process.lockstep, script, port, name, env = { LOCKSTEP_TOKEN = token }, delay = delay }
    end
    local master = member("master", "secret")
    local visitors = {
      "sh",
      "-c",
      'LOCKSTEP_TOKEN=secrets "$@" wrong; LOCKSTEP_TOKEN= "$@" none; "$@" friend',
      "sh",
      process.lockstep,
      script,
      port,
      env = master.env,
    }
    local results = crowd.succeed(crowd.run({ master, visitors }))
    assert.equal("1\n", results[1].output)
    expect.contains(results[2].stderr, "has another LOCKSTEP_TOKEN; every rank needs the same token\n", "has none")
  end)

  with_bash("admits a client from behind a crowd of strays", function(folder, visits)
    local store = lk.dist.TCPStore("127.0.0.1", 0, { is_master = true })
    local script = folder.write("script.lua",
      crowd.PRELUDE .. "dist.TCPStore('127.0.0.1', tonumber(arg[1])):set('a', 'b')")
    crowd.succeed({ process.run({ "bash", visits, store.port, process.lockstep, script, store.port }) })
    assert.same({ "b", 1 }, { store:get("a"), store:num_keys() })
  end)

  with_bash("drops strays and latecomers while a job runs, which goes on", function(folder, visits)
    local late = ("%s run --device cpu --nnodes 2 --node-rank 1 --master-port $PORT %s"):format(
      process.quote(process.lockstep), folder.write("late.lua", ""))
    local results = crowd.succeed(crowd.on_hosts(2, 1, ([[
      dist.barrier()
      if dist.rank() == 1 then
        assert(os.execute(%q))
        assert.is_nil((os.execute(%q)))
        assert.is_nil((os.execute(%q)))
      end
      assert.equal(2, dist.all_reduce(lk.tensor(1)):item())
    ]]):format("bash " .. visits .. " $PORT", "LOCKSTEP_TOKEN=other " .. late, late)))
    assert.equal("", results[1].output)
    expect.contains(results[2].stderr, "has another LOCKSTEP_TOKEN", "duplicate rank")
  end)
end)
