local lk = require "lockstep"
local nn, optim, dist = lk.nn, lk.optim, lk.dist

local function train(ddp, model)
  local optimizer = optim.SGD(ddp:parameters(), { lr = 0.1 })
  model(lk.tensor({ 1 + 2 * dist.rank() }, { device = dist.device() })):backward()
  optimizer:step()
  local weights = dist.all_gather(ddp.module.weight:detach())
  assert(lk.equal(weights[1], weights[2]), "the ranks have trained separate models")
end

return lk.repro {
  title = "The loop calls the model, not its DDP wrapper",
  symptom = [[The model is wrapped, but the loop still calls the original, so nothing averages the gradients. PyTorch
    trains a separate model on each rank without a word; Lockstep refuses the step.]],
  fix = "Call the wrapper.",
  ranks = 2,

  faulty = function()
    local model = nn.Linear(1, 1):to(dist.device())
    train(nn.DDP(model), model)
  end,
  expect = "never reduced",

  right = function()
    local ddp = nn.DDP(nn.Linear(1, 1):to(dist.device()))
    train(ddp, ddp)
  end,
}
