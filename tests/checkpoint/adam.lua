-- A run with AdamW in two groups, a warm-up and cosine, a bare parameter and a bfloat16 one. It draws nothing.
local lk = require("lockstep")
local nn, dist = lk.nn, lk.dist

local adam = {}

function adam.new(lr)
  local device = dist.device()
  local layer = nn.Linear(3, 2)
  layer:load_state_dict({ weight = lk.arange(0, 6):reshape({ 2, 3 }):cos(), bias = lk.zeros({ 2 }) })
  local run = { model = nn.DDP(layer:to(device)), scale = nn.Parameter(lk.ones({ 2 }, { device = device })) }
  run.narrow = nn.Parameter(lk.ones({ 2 }, { dtype = "bfloat16", device = device }))
  local groups = { { params = layer:parameters() }, { params = { run.scale, run.narrow }, weight_decay = 0 } }
  run.optimizer = lk.optim.AdamW(groups, { lr = lr })
  run.schedule = lk.optim.lr_scheduler.WarmupCosineLR(run.optimizer, 10, { warmup_steps = 2 })
  return run
end

function adam.advance(run, first, last)
  for step = first, last do
    local x = (lk.arange(0, 3) + step + dist.rank()):sin():to(dist.device())
    run.model(x):square():sum():backward()
    run.scale.grad, run.narrow.grad = run.scale:detach() * step, lk.ones_like(run.narrow)
    run.optimizer:step()
    run.optimizer:zero_grad()
    run.schedule:step()
  end
  return run
end

return adam
