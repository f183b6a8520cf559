-- lockstep run control.lua SEED FAILS: each rank sends its launcher news that is nonsense, and has the launcher send it
-- orders. Unless FAILS is "fails", none of the news is of a failure, and so the job must go on.
local lk = require("lockstep")
local noise = require("survive.protocols.noise")
local tap = require("support.native").load("tap")

local CONTROL_FD = 4

math.randomseed(tonumber(arg[1]), lk.dist.rank())
for round = 1, 200 do
  local kind = noise.pick({ "n", "n", "s", "", "x", "\xff", arg[2] == "fails" and "f" or "n" })
  local text = round % 100 == 0 and ("%s"):rep(40000) or noise.pick({ "", "%s%n", noise.bytes(200) })
  local news = kind .. text .. "\0"
  tap.write(arg[2] == "fails" and noise.damage(news) or news:gsub("%f[^\0]f", "g") .. "", CONTROL_FD)
  if round % 100 == 50 and lk.dist.rank() == 0 then
    -- The job is known by its launcher, which then asks where the ranks are.
    os.execute("kill -USR1 " .. require("lockstep.shell.agent.entry").job)
  end
  assert(lk.dist.all_reduce(lk.tensor(round)):item() == round * lk.dist.world_size())
end
tap.write("n" .. noise.bytes(50):gsub("\0", ""), CONTROL_FD) -- and one that never ends
