local lk = require "lockstep"
local nn, dist = lk.nn, lk.dist

local Net = nn.Module:extend("Net")

function Net:init()
  self.net1, self.net2 = nn.Linear(2, 2, { bias = false }), nn.Linear(2, 2, { bias = false })
end

function Net:forward(x)
  return self.net1(x)
end

local function step(ddp)
  ddp:zero_grad()
  ddp(lk.full({ 2 }, 1 + 2 * dist.rank(), { device = dist.device() })):sum():backward()
  assert(ddp.module.net1.weight.grad:eq(2):all(), "the first layer's gradient is not the ranks' mean")
end

return lk.repro {
  title = "An unused layer must be named before buckets are rebuilt",
  source = "https://github.com/pytorch/pytorch/pull/45933",
  symptom = [[The forward skips net2. PyTorch once rebuilt its buckets from the incomplete backward, and so reported a
    size mismatch instead of the cause. Here the error stays the same however often the script goes on.]],
  fix = "Wrap with find_unused_parameters = true.",
  ranks = 2,

  faulty = function()
    local ddp = nn.DDP(Net():to(dist.device()))
    for _ = 1, 3 do
      local _, failure = pcall(step, ddp)
      assert(tostring(failure):find("net2.weight", 1, true), "the error does not name the unused weight")
      assert(ddp:stats().rebuilds == 0, "the buckets were rebuilt from an incomplete backward")
    end
    step(ddp)
  end,
  expect = "find_unused_parameters",

  right = function()
    local ddp = nn.DDP(Net():to(dist.device()), { find_unused_parameters = true })
    for _ = 1, 4 do
      step(ddp)
      assert(ddp.module.net2.weight.grad == nil, "the unused layer has a gradient")
    end
  end,
}
