local expect = require("support.expect")
local job = require("support.job")
local replicas = require("ddp.replicas")
local lk = require("lockstep")
local nn, optim, dist = lk.nn, lk.optim, lk.dist

local STEPS = 4

local function expect_trained(model, reference)
  for i, parameter in ipairs(model:parameters()) do
    expect.close(reference:parameters()[i]:tolist(), parameter)
  end
end

--- As for export. It must not be taken for drift at exit.
local function change_on_rank_0(model)
  if dist.rank() == 0 then
    model[3].weight:detach():mul_(2)
    model:to("float16")
  end
end

--- Each rank steps the parameters that `owner` gives it, and broadcasts them.
local function train_sharded(owner)
  local ddp, optimizers = nn.DDP(replicas.model()), {}
  for i, parameter in ipairs(ddp:parameters()) do
    optimizers[i] = owner(i) == dist.rank() and optim.SGD({ parameter }, { lr = 0.125, momentum = 0.5 })
  end
  for step = 1, STEPS do
    ddp:zero_grad()
    replicas.loss(ddp, step):backward()
    for i, parameter in ipairs(ddp:parameters()) do
      if optimizers[i] then
        optimizers[i]:step()
      end
      dist.broadcast(parameter:detach(), { src = owner(i) })
    end
  end
  return ddp.module
end

local function train_sharpness_aware()
  local ddp, opt = replicas.trainer()
  for step = 1, STEPS do
    local kept = {}
    ddp:no_sync(function() replicas.loss(ddp, step):backward() end)
    for i, parameter in ipairs(ddp:parameters()) do
      kept[i] = parameter:detach():clone()
      parameter:detach():add_(parameter.grad, { alpha = 0.05 })
    end
    opt:zero_grad()
    replicas.loss(ddp, step):backward()
    for i, parameter in ipairs(ddp:parameters()) do
      parameter:detach():copy_(kept[i])
    end
    opt:step()
    opt:zero_grad()
  end
  return ddp.module
end

local function train_averaging_by_hand(is_flat)
  local ddp, opt = replicas.trainer()
  for step = 1, STEPS do
    opt:zero_grad()
    replicas.loss(ddp.module, step):backward()
    local grads, first = {}, 1
    for i, parameter in ipairs(ddp:parameters()) do
      grads[i] = is_flat and parameter.grad:flatten() or dist.all_reduce(parameter.grad, { op = "avg" })
    end
    local flat = is_flat and dist.all_reduce(lk.cat(grads), { op = "avg" })
    for _, parameter in ipairs(flat and ddp:parameters() or {}) do
      parameter.grad = flat:narrow(1, first, parameter:numel()):reshape(parameter.shape)
      first = first + parameter:numel()
    end
    nn.utils.clip_grad_norm_(ddp:parameters(), 100)
    opt:step()
  end
  return ddp.module
end

describe("a correct script that moves its replicas apart #device", function()
  for _, flags in ipairs({ {}, { "--check-replicas", "1" } }) do
    it("runs with no option" .. (flags[1] and ", under --check-replicas too" or ""), function()
      job.on_ranks(flags[1] and 2 or 3, function(_, size)
        local reference = replicas.reference(STEPS)
        local trained = {
          train_sharded(function(i) return i % size end),
          train_sharded(function() return 1 end),
          train_averaging_by_hand(false),
          train_averaging_by_hand(true),
        }
        for _, model in ipairs(trained) do
          expect_trained(model, reference)
          change_on_rank_0(model)
        end
        change_on_rank_0(train_sharpness_aware())
        lk.synchronize()
      end, { flags = flags })
    end)
  end

  it("may write the same values, look at a norm, or train something of its own on one rank", function()
    job.on_ranks(2, function(rank)
      local ddp, opt = replicas.trainer()
      local own, weight = replicas.model(), ddp.module[1].weight
      local own_opt = optim.SGD(own:parameters(), { lr = 0.1 + rank })
      replicas.train(ddp, opt, STEPS, {
        between = function() return rank == 0 and nn.utils.clip_grad_norm_(ddp:parameters(), math.huge) end,
        after = function(step)
          local kept = weight:clone()
          if rank == step % 2 then
            weight:zero_():copy_(kept)
          end
          lk.enable_grad(function() replicas.loss(own, step):backward() end)
          own_opt:step()
        end,
      })
      expect_trained(ddp, replicas.reference(STEPS))
    end)
  end)

  it("may declare parameters per_rank, which a join then leaves alone, or take local steps", function()
    job.on_ranks(2, function(rank)
      local ddp = nn.DDP(replicas.model())
      local head = ddp.module[3]
      local opt = optim.SGD({
        { params = ddp.module[1]:parameters() },
        { params = head:parameters(), per_rank = true, lr = rank },
      }, { lr = 0.1, momentum = 0.5 })
      nn.init.constant_(head.bias, 7)
      ddp:join(function() replicas.train(ddp, opt, 2 + rank) end, { optimizer = opt })
      replicas.train(ddp, opt, 2)
      assert.same({ rank, rank == 0 }, { opt.param_groups[2].lr, head.bias:item() == 7 })

      ddp, opt = replicas.trainer({ allow_unsynced_step = true })
      ddp:no_sync(replicas.train, ddp, opt, 2)
      replicas.train(ddp, opt, 2)
    end)
  end)
end)
