local lk = require "lockstep"
local nn, optim, dist = lk.nn, lk.optim, lk.dist

local Heads = nn.Module:extend("Heads")

function Heads:init(forward)
  self.busy, self.idle, self.forward = nn.Parameter(lk.ones({})), nn.Parameter(lk.ones({})), forward
end

local function check(forward, options)
  local ddp = nn.DDP(Heads(forward):to(dist.device()), options)
  ddp(1 + 2 * dist.rank()):backward()
  optim.SGD(ddp:parameters(), { lr = 0.1, weight_decay = 0.1 }):step()
  assert(math.abs(ddp.module.busy:item() - 0.79) < 1e-6, "the weight in use is wrong")
  assert(ddp.module.idle:item() == 1, ("the idle weight has moved to %.2f"):format(ddp.module.idle:item()))
end

return lk.repro {
  title = "A weight that no rank uses still decays",
  source = "https://github.com/pytorch/pytorch/issues/28294",
  symptom = [[To quiet the error about unused parameters, the forward adds zero times each of them. A gradient of zero
    is not the same as none: weight decay and momentum now move a weight that one process would leave alone.]],
  fix = "With find_unused_parameters, a parameter that no rank used keeps its gradient untouched.",
  ranks = 2,

  faulty = function()
    check(function(self, x) return self.busy * x + 0 * self.idle end)
  end,
  expect = "the idle weight has moved to 0.99",

  right = function()
    check(function(self, x) return self.busy * x end, { find_unused_parameters = true })
  end,
}
