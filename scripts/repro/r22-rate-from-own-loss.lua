local lk = require "lockstep"
local nn, optim, dist = lk.nn, lk.optim, lk.dist

local function train(shares_loss)
  local ddp = nn.DDP(nn.Linear(1, 1, { bias = false }):to(dist.device()))
  nn.init.zeros_(ddp.module.weight)
  local optimizer, best = optim.SGD(ddp:parameters(), { lr = 0.02 }), math.huge
  local x = lk.tensor({ 1 + 2 * dist.rank() }, { device = dist.device() })
  for _ = 1, 5 do
    optimizer:zero_grad()
    local loss = (ddp(x) - 6 * dist.rank()):square()
    loss:backward()
    optimizer:step()
    local watched = (shares_loss and dist.all_reduce(loss:detach(), { op = "avg" }) or loss):item()
    if watched >= best then
      optimizer.param_groups[1].lr = optimizer.param_groups[1].lr / 2
    end
    best = math.min(best, watched)
  end
  local weights = dist.all_gather(ddp.module.weight:detach())
  assert(lk.equal(weights[1], weights[2]), "the ranks have trained separate models")
end

return lk.repro {
  title = "Each rank cuts the rate when its own loss stalls",
  symptom = [[The gradients are still averaged, but the ranks step by different amounts, and their models drift apart.
    Lockstep stops in the next backward, and names the setting.]],
  fix = "Decide from the loss averaged over the ranks.",
  ranks = 2,

  faulty = function()
    train(false)
  end,
  expect = "the learning rate lr",

  right = function()
    train(true)
  end,
}
