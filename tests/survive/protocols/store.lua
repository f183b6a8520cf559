-- lockstep store.lua SEED ROUNDS: serves a store on a loopback port, and sends it damaged handshakes, frames and
-- requests. A client that behaves must notice nothing. Then clients are given damaged answers.
local core = require("lockstep.core")
local lk = require("lockstep")
local noise = require("survive.protocols.noise")
local tap = require("support.native").load("tap")
local trail = require("survive.trail")
local usage = require("survive.usage")

local seed, rounds, pick = tonumber(arg[1]), tonumber(arg[2]), noise.pick
local HOST, HEADER_BYTES = "127.0.0.1", 8

local store = lk.dist.TCPStore(HOST, 0, { is_master = true })
local descriptors = usage.descriptors("self")
local answers = {}

local function request()
  local key = pick({ "", "a", "b", "%s%n", ("k"):rep(4096), ("k"):rep(4097), noise.bytes(4) })
  local function value()
    return pick({ "", "1", "-1", " 7", "9223372036854775807", "-9223372036854775808", ("9"):rep(30), noise.bytes(40) })
  end
  local new, expected = value(), value()
  local bytes = ("<I4I4I4I4"):pack(math.random(0, 6), #key, #new, #expected) .. key .. new .. expected
  return math.random(2) == 1 and noise.damage(bytes) or bytes
end

--- Whole frames, each of which must be answered.
local function send_requests(wire)
  for _ = 1, 50 do
    wire:send("message", request())
  end
  local deadline = lk.time() + 60
  for _ = 1, 50 do
    local kind = wire:receive()
    while not kind do
      assert(lk.time() < deadline, "the store has stopped answering")
      core.await_wires({ wire }, 0.1)
      kind = wire:receive()
    end
    assert(kind ~= "closed", "the store hung up")
    answers[kind] = true
  end
end

local function send_frames()
  for _ = 1, math.random(5) do
    local body = request()
    tap.write(noise.damage(("<I4s4"):pack(0, body)))
  end
end

local function shake_hands_badly(round)
  tap.garble(seed * 100003 + round, 2)
  local wire = core.connect(HOST, store.port)
  tap.garble(0, 0)
  return wire and wire:close()
end

--- The lengths are spared, since a client would rightly wait for the rest of a longer answer.
local function hear_badly(round)
  local client = lk.dist.TCPStore(HOST, store.port, { timeout = 60 })
  client:set_timeout(1e-3)
  tap.garble(seed * 100003 + round, 2, HEADER_BYTES)
  for _ = 1, 10 do
    local added, sum = pcall(client.add, client, "sum", 1)
    local counted, keys = pcall(client.num_keys, client)
    assert((not added or math.type(sum) == "integer") and (not counted or math.type(keys) == "integer"),
      "a damaged answer was neither an error nor a number")
    pcall(client.compare_set, client, "a", "", "1")
    pcall(client.get, client, "a")
  end
  tap.garble(0, 0)
end

math.randomseed(seed)
for round = 1, rounds do
  trail("round " .. round)
  local wire = assert(core.connect(HOST, store.port))
  send_requests(wire)
  send_frames()
  shake_hands_badly(round)
  assert(store:add("the witness", 1) == round, "a client that behaves was disturbed")
  wire:close()
  hear_badly(round)
end

trail("the end")
assert(next(answers, (next(answers))), "all answers were alike")
usage.collect()
local deadline = lk.time() + 20
while usage.descriptors("self") > descriptors do
  assert(lk.time() < deadline, "the store has kept sockets open")
  lk.sleep(0.01)
end
