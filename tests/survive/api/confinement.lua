-- Keeps the fuzzer from waiting, from killing itself, and from any address but a loopback port of its own. Most of
-- this is done to the C module, so it also holds for whatever Lua function is added later. Files need no guard: the
-- fuzzer runs in a scratch folder, and knows no string that leads out of it.
local core = require("lockstep.core")
local lk = require("lockstep")
local usage = require("survive.usage")

local confinement = {}

local open_tcp_store, await_store, arm_fault, sleep = core.open_tcp_store, core.await_store, core.arm_fault, lk.sleep

local own_store, own_port = open_tcp_store("127.0.0.1", 0, true, 60)
confinement.store = own_store

function core.open_tcp_store(_, _, serves)
  return open_tcp_store("127.0.0.1", serves and 0 or own_port, serves, 60)
end

function core.connect()
  return nil, "the fuzzer connects nowhere"
end

function core.await_store(store, name, key)
  return await_store(store, name, key, 0)
end

function core.arm_fault(fault)
  return arm_fault({ action = fault.action, rank = fault.rank, seconds = fault.seconds, at = 1 << 50 })
end

function lk.sleep(seconds, ...)
  return sleep(type(seconds) == "number" and seconds > 0 and 0 or seconds, ...)
end

-- With no port for a prompt, lk.breakpoint raises instead of waiting for one.
require("lockstep.shell.agent.entry").job = nil

-- Once the ranks have met, dist.init waits for nobody.
lk.dist.barrier()

--- Undoes the settings that would spoil the calls to come.
function confinement.restore()
  core.release_sigterm(true)
  lk.set_num_threads(1)
  for _, device in ipairs(usage.DEVICES) do
    lk.set_memory_limit(64 << 20, device)
    local _ = device:find("^cuda") and pcall(lk.synchronize, device) -- a kernel may have left a fault to report
  end
end

return confinement
