local expect = require("support.expect")
local job = require("support.job")
local models = require("support.models")
local lk = require("lockstep")
local nn, optim, dist = lk.nn, lk.optim, lk.dist

local function scaled(device)
  local model = models.scalars({ "w" }, function(self, x) return self.w * x * self.factor end, device)
  model:register_buffer("factor", lk.tensor(2, { device = device }))
  return model
end

describe("DDP's buffers #device", function()
  it("do not disturb the graphs that saved them (R6, R7)", function()
    job.on_ranks(2, function(rank, _, device)
      local ddp = nn.DDP(scaled(device));
      (ddp(1 + 2 * rank) + ddp(2 + 2 * rank)):backward()
      expect.equal(10, ddp.module.w.grad)

      ddp:zero_grad()
      ddp.module.factor:fill_(2 + 2 * rank)
      local first, second = ddp(1), lk.autograd.checkpoint(function() return ddp(1):exp():log() end)
      first:backward()
      expect.equal(2, ddp.module.factor)
      second:backward()
      expect.close(6, ddp.module.w.grad)
    end)
  end)

  it("follow the first rank after each synced backward, even if replaced or registered later", function()
    job.on_ranks(2, function(rank, _, device)
      for _, broadcasts in ipairs({ true, false }) do
        local model = scaled(device)
        local ddp = nn.DDP(model, { broadcast_buffers = broadcasts })
        local alias = model:state_dict().factor
        model:register_buffer("ids", lk.tensor({ rank, 5 }, { dtype = "int64", device = device }))
        model:register_buffer("large", lk.zeros({ 40000 }, { dtype = "uint8", device = device }))
        model.large = model.large + rank
        model.factor:add_(rank)
        ddp:no_sync(function() ddp(1):backward() end)
        expect.equal(2 + rank, model.factor)
        ddp(1):backward()
        local own = broadcasts and 0 or rank
        assert.same({ 2 + own, { own, 5 }, own }, { alias:item(), model.ids:tolist(), model.large[-1]:item() })
      end
    end)
  end)

  it("let rank 0 evaluate alone, with no collective and no effect (R14)", function()
    job.on_ranks(2, function(rank, _, device)
      local results = {}
      for run = 1, 2 do
        lk.manual_seed(0)
        local ddp = nn.DDP(nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)):to(device))
        local opt, x = optim.SGD(ddp:parameters(), { lr = 0.1 }), lk.randn({ 2, 4, 2 }, { device = device })[rank + 1]
        for _ = 1, 3 do
          (ddp(x) ^ 3):mean():backward()
          opt:step()
          local before = dist.stats().collectives
          if run == 2 and rank == 0 then
            ddp:eval()(x)
            lk.no_grad(ddp, x)
            ddp:train()
          end
          assert.equal(before, dist.stats().collectives)
        end
        results[run] = { ddp.module[1].weight:tolist(), ddp.module[2].running_var:tolist() }
      end
      assert.same(results[1], results[2])
      assert.same(results[1], dist.broadcast_object(results[1]))
    end)
  end)
end)
