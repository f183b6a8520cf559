local lk = require "lockstep"
local nn, dist = lk.nn, lk.dist

local function train(seed)
  local device = dist.device()
  local ddp, seen = nn.DDP(nn.Linear(1, 1):to(device)), lk.zeros({ 100 })
  for ids in lk.data.Loader(lk.arange(0, 100), { batch_size = 10, shuffle = true, seed = seed }):epoch() do
    ddp(ids:unsqueeze(2):to("float32", device)):mean():backward()
    seen[ids] = lk.ones({ #ids })
  end
  assert(dist.all_reduce(seen:to(device)):eq(1):all(), "an epoch did not see every row once")
end

return lk.repro {
  title = "Each rank shuffles the data by its own seed",
  symptom = [[Each rank takes its share of another order, so an epoch sees some rows twice and others never.]],
  fix = "Give every rank's Loader the same seed.",
  ranks = 2,

  faulty = function() train(7 + dist.rank()) end,
  expect = "differ in seed",

  right = function() train(7) end,
}
