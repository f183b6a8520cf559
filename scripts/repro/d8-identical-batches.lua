local lk = require "lockstep"
local nn, dist = lk.nn, lk.dist

local function train(draw_rows)
  lk.manual_seed(0)
  local data, ddp = lk.randn({ 1000, 4 }), nn.DDP(nn.Linear(4, 1):to(dist.device()))
  local opt = lk.optim.SGD(ddp:parameters(), { lr = 0.1 })
  for _ = 1, 4 do
    ddp(data[draw_rows()]:to(dist.device())):mean():backward()
    opt:step()
    opt:zero_grad()
  end
  lk.synchronize()
end

return lk.repro {
  title = "Every rank draws the same batches",
  symptom = [[The ranks are seeded alike, and each picks its rows at random. They all pick the same ones, so more ranks
    cost more and learn nothing more.]],
  fix = "Draw the whole batch, and take this rank's share of it, as lk.data.Loader does.",
  ranks = 2,

  faulty = function()
    train(function() return lk.randint(0, 1000, { 8 }) end)
  end,
  expect = "the same inputs",

  right = function()
    train(function() return lk.randint(0, 1000, { dist.world_size(), 8 })[dist.rank() + 1] end)
  end,
}
