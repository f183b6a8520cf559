-- Training loops that are written in less usual ways: the right ones give the value of one process, and the wrong ones
-- are named.
local expect = require("support.expect")
local job = require("support.job")
local process = require("support.process")
local replicas = require("ddp.replicas")
local lk = require("lockstep")
local nn, optim, dist = lk.nn, lk.optim, lk.dist

local function rows(count)
  return lk.arange(0, count * 40):reshape({ count, 40 }):float():sin()
end

--- The shares of batches of four rows or, for one process, the whole batches.
local function batches_of(count, is_alone)
  if not is_alone then
    return lk.data.Loader({ rows(count) }, { global_batch_size = 4 }):epoch()
  end
  local whole, place = rows(count):split(4), 0
  return function()
    place = place + 1
    return whole[place]
  end
end

local function expect_same_weights(reference, model)
  for i, parameter in ipairs(model:parameters()) do
    expect.close(reference:parameters()[i]:tolist(), parameter)
  end
end

local function average_gradients(model)
  for _, parameter in ipairs(model:parameters()) do
    dist.all_reduce(parameter.grad, { op = "avg" })
  end
end

local function train_by_hand(is_alone, after_backward)
  local model = replicas.model()
  for x in batches_of(12, is_alone) do
    model(x:to(dist.device())):square():mean():backward()
    after_backward(model)
    for _, parameter in ipairs(model:parameters()) do
      parameter:detach():sub_(parameter.grad, { alpha = 0.1 })
    end
    model:zero_grad()
  end
  return model
end

describe("a right loop #device", function()
  it("may optimise each batch's inputs, shard a model of equal layers, or save between local steps", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/state"
    job.on_ranks(2, function(rank, _, device)
      local function train_sharded(is_alone)
        lk.manual_seed(1)
        local model = nn.Sequential(nn.Linear(40, 40), nn.Linear(40, 40)):to(device)
        local opt = optim.SGD((is_alone and model or model[rank + 1]):parameters(), { lr = 0.1 })
        for x in batches_of(8, is_alone) do
          model:zero_grad()
          model(x:to(device)):square():mean():backward()
          if not is_alone then
            average_gradients(model)
          end
          opt:step()
          for i, parameter in ipairs(is_alone and {} or model:parameters()) do
            dist.broadcast(parameter:detach(), { src = (i - 1) // 2 })
          end
        end
        return model
      end
      local sharded = train_sharded(false)
      dist.save_checkpoint(path, { model = sharded })
      expect_same_weights(train_sharded(true), sharded)

      local function train_adversarially(model, is_alone)
        local opt = optim.SGD(model:parameters(), { lr = 0.1 })
        for x in batches_of(8, is_alone) do
          local delta = lk.zeros(x.shape, { device = device }):requires_grad_(true)
          local attacker = optim.SGD({ delta }, { lr = 0.1 })
          for _ = 1, 2 do
            (-model(x:to(device) + delta):square():sum()):backward()
            attacker:step()
          end
          opt:zero_grad()
          model(x:to(device) + delta:detach()):square():mean():backward()
          opt:step()
        end
        return model
      end
      expect_same_weights(train_adversarially(replicas.model(), true), train_adversarially(nn.DDP(replicas.model())))

      local ddp, opt = replicas.trainer({ allow_unsynced_step = true })
      ddp:no_sync(replicas.train, ddp, opt, 2)
      dist.save_checkpoint(path, { model = ddp, optimizer = opt })
      ddp:no_sync(function() replicas.loss(ddp, 3):backward() end)
      expect.raises(function() dist.save_checkpoint(path, { model = ddp }) end, "has an unreduced gradient")
    end)
  end)
end)

describe("a hand-written update #device", function()
  it("with no wrapper is kept out of a checkpoint, unless its gradients were averaged", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/state"
    job.on_ranks(2, function()
      local right = train_by_hand(false, average_gradients)
      dist.save_checkpoint(path, { model = right })
      local wrong = train_by_hand(false, type)
      expect.raises(function() dist.save_checkpoint(path, { model = wrong }) end, "0.weight on rank 1", "hand-written")
      expect_same_weights(train_by_hand(true, type), right)
    end)
  end)

  it("is named at exit with no wrapper, and on gradients from autograd.grad", function()
    local function train_on_own_gradients()
      local ddp = nn.DDP(replicas.model())
      local bias = ddp.module[3].bias
      bias:detach():sub_(lk.autograd.grad(replicas.loss(ddp, 1), { bias })[1])
    end
    for _, train in ipairs({ function() train_by_hand(false, type) end, train_on_own_gradients }) do
      local result = job.attempt(2, train)
      assert.equal(1, result.status, result.output)
      expect.contains(result.stderr, "at exit: the replicas have drifted apart", "hand-written update needs gradients")
    end
  end)
end)

describe("a wrong loop #device", function()
  it("is named if it reads its gradients and meets a NaN, edits one row, or hides an uneven batch", function()
    job.on_ranks(2, function(rank, _, device)
      local Plain = optim.Optimizer:extend("Plain", { lr = 0.1 })
      function Plain.update(_, parameter, gradient, _, group) parameter:sub_(gradient, { alpha = group.lr }) end

      local ddp = nn.DDP(replicas.model())
      local opt = Plain(ddp:parameters())
      replicas.train(ddp, opt, 3)
      expect.raises(function()
        opt:zero_grad()
        local loss = replicas.loss(ddp, 4) * (rank == 1 and math.huge or 1)
        loss:backward()
        opt:step()
        lk.synchronize()
      end, "a NaN", "arose on rank 1")
      assert.is_true(ddp.module[1].weight:isfinite():all())

      ddp, opt = replicas.trainer()
      local function edit(step) return step == 2 and rank == 1 and ddp.module[1].weight.grad[30]:add_(1) end
      local progress = {}
      expect.raises(function() replicas.train(ddp, opt, 6, { between = edit }, progress) end, "0.weight on rank 1")
      assert.equal(4, progress.step)

      local loaded = {}
      for x in batches_of(7) do
        loaded[#loaded + 1] = (x / 2):to(device)
      end
      ddp = nn.DDP(replicas.model())
      local function backward(x)
        (ddp(x):square():sum() / #x):backward()
        lk.synchronize()
      end
      backward(loaded[1])
      expect.raises(function() backward(loaded[2]) end, "a mean written by hand", "warn_uneven = false")
    end)
  end)

  it("is named on every rank, however far the hosts have run ahead of their devices", function()
    job.on_ranks(2, function(rank)
      local ddp, opt = replicas.trainer()
      expect.raises(function()
        for step = 1, 40 do
          opt.param_groups[1].lr = step == 3 and rank or 0.01
          replicas.loss(ddp, step):backward()
          opt:step()
          opt:zero_grad()
        end
        lk.synchronize()
      end, "drifted apart", "lr")
      dist.barrier()
    end)
  end)

  it("is told what to do if one rank skips a step", function()
    local result = job.attempt(2, function(rank)
      local ddp, opt = replicas.trainer()
      for step = 1, 3 do
        replicas.loss(ddp, step):backward()
        if step ~= 2 or rank == 0 then
          opt:step()
        end
      end
      lk.synchronize()
    end)
    expect.contains(result.stderr, "different numbers of optimizer steps", "ddp:join")
  end)
end)
