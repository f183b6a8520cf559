local expect = require("support.expect")
local job = require("support.job")
local models = require("support.models")
local process = require("support.process")
local replicas = require("ddp.replicas")
local lk = require("lockstep")
local nn, F, optim, dist = lk.nn, lk.nn.functional, lk.optim, lk.dist

--- Trains until it is stopped, which must be in the given step. The job then ends well, which shows that a difference
--- is not reported twice.
local function stops_in(step, ddp, optimizer, hooks, ...)
  local progress = {}
  expect.raises(function() replicas.train(ddp, optimizer, 6, hooks, progress) end, "drifted apart", "per_rank", ...)
  assert.equal(step, progress.step)
end

describe("replicas that drift apart #device", function()
  it("are named by the next step, with the setting in which the steps differed", function()
    job.on_ranks(3, function(rank, _, device)
      local ddp, opt = replicas.trainer()
      stops_in(4, ddp, opt, {
          after = function(step) opt.param_groups[1].lr = step == 2 and rank == 2 and 0.0625 or 0.125 end,
        }, "0.weight on rank 2 differs from that on rank 0", "step at ./tests/ddp/replicas.lua:",
        device == "cpu" and "lr was 0.0625 on rank 2 but 0.125 on rank 0" or "lr differed")

      ddp = nn.DDP(replicas.model())
      stops_in(2, ddp, optim.AdamW(ddp:parameters(), { betas = { 0.9, rank == 1 and 0.99 or 0.999 } }), nil, "betas")

      ddp, opt = replicas.trainer()
      stops_in(2, ddp, opt, {
        between = function() return rank == 0 and nn.utils.clip_grad_norm_(ddp:parameters(), 0.01) end,
      }, "on rank 0 differs", "max_norm")

      ddp, opt = replicas.trainer()
      stops_in(4, ddp, opt, {
        between = function(step) return step == 3 and ddp.module[3].bias.grad:add_(rank // 2) end,
      }, "2.bias on rank 2", "a gradient was changed")

      local Noisy = optim.Optimizer:extend("Noisy", { lr = 0.1 })
      function Noisy.update(_, parameter, gradient, _, group)
        parameter:sub_(gradient + rank % 2, { alpha = group.lr })
      end

      ddp = nn.DDP(replicas.model())
      stops_in(2, ddp, Noisy(ddp:parameters()), nil, "0.weight on rank 1")

      ddp = nn.DDP(replicas.model())
      stops_in(2, ddp, optim.SGD((rank == 1 and ddp.module[1] or ddp):parameters(), { lr = 0.1 }), nil, "2.weight")
    end)
  end)

  it("are named after a write, however small, in any dtype and through any hook", function()
    job.on_ranks(2, function(rank, _, device)
      for _, hook in ipairs({ "none", "float16", "function" }) do
        local ddp, opt = replicas.trainer({ bucket_cap_mb = 0 })
        if hook ~= "none" then
          ddp:register_comm_hook(hook == "float16" and hook or function(bucket)
            dist.all_reduce(bucket.buffer, { op = "avg" })
          end)
        end
        stops_in(4, ddp, opt, {
          before = function(step) return step == 3 and rank == 1 and ddp.module[1].weight[29][7]:add_(1e-3) end,
        }, "0.weight", (device == "cpu" or rank == 1) and "written on rank 1" or "written")
      end

      for _, dtype in ipairs({ "bfloat16", "float64" }) do
        local model = models.linear({ "trained", "frozen" }, device):to(dtype)
        model.frozen:requires_grad_(false)
        local ddp = nn.DDP(model)
        local opt = optim.SGD({ model.trained }, { lr = 0.5 })
        model.frozen:fill_(rank)
        expect.raises(function()
          for _ = 1, 2 do
            ddp({ trained = rank, frozen = 1 }):backward()
            opt:step()
          end
          lk.synchronize()
        end, "parameter frozen on rank 1", "load_state_dict")
      end
    end)
  end)

  it("are compared within their own group, and among the ranks of a join that have data", function()
    job.on_ranks(4, function(rank)
      local halves = { dist.new_group({ 0, 1 }), dist.new_group({ 2, 3 }) }
      local ddp, opt = replicas.trainer({ process_group = halves[rank // 2 + 1] })
      opt.param_groups[1].lr = rank == 3 and 0.5 or 0.1 + rank // 2
      if rank < 2 then
        replicas.train(ddp, opt, 3)
      else
        stops_in(2, ddp, opt, nil, "on rank 3 differs from that on rank 2")
      end

      ddp, opt = replicas.trainer()
      ddp:join(function()
        if rank > 0 then
          stops_in(4, ddp, opt, { after = function(step) opt.param_groups[1].lr = step == 2 and rank // 3 or 0.1 end },
            "on rank 3 differs from that on rank 1")
        end
      end, { optimizer = opt })
    end)
  end)

  it("are kept out of a checkpoint, however it is given them", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/state"
    job.on_ranks(2, function(rank)
      local ddp, opt = replicas.trainer()
      replicas.train(ddp, opt, 1)
      dist.save_checkpoint(path, { model = ddp })
      local good = process.read_file(path)
      opt.param_groups[1].momentum = rank / 2
      replicas.train(ddp, opt, 1)
      local weights = ddp:state_dict()
      for _, given in ipairs({ { model = ddp }, { inner = ddp.module }, { all = { weights } }, { opt = opt } }) do
        expect.raises(function() dist.save_checkpoint(path, given) end, "nothing was written",
          "momentum was 0.5 on rank 1")
      end
      assert.equal(good, process.read_file(path))
      dist.save_checkpoint(path, { rank = rank })

      ddp = nn.DDP(replicas.model())
      replicas.loss(ddp.module, 1):backward()
      lk.no_grad(function() ddp.module[3].bias:sub_(ddp.module[3].bias.grad) end)
      ddp:zero_grad()
      expect.raises(function() dist.save_checkpoint(path, { model = ddp }) end, "2.bias", "hand-written update")
    end)
  end)

  it("in the last step are named at exit, even if the wrapper has been collected", function()
    local endings = {
      ["lr was 0.25 on rank 1 but 0.125 on rank 0"] = function(rank)
        local ddp, opt = replicas.trainer()
        replicas.train(ddp, opt, 2, {
          before = function(step) opt.param_groups[1].lr = step == 2 and rank == 1 and 0.25 or 0.125 end,
          after = function() ddp.module[1].weight:clamp_(-1, 1) end,
        })
      end,
      ["0.weight on rank 1 differs from that on rank 0. It was written on rank 0"] = function(rank)
        local ddp, opt = replicas.trainer()
        replicas.train(ddp, opt, 2, {
          between = function(step) return step == 2 and rank == 0 and ddp.module[1].weight[30][40]:zero_() end,
        })
      end,
      ["hand-written update needs gradients that were reduced"] = function()
        local ddp = nn.DDP(replicas.model())
        replicas.loss(ddp.module, 1):backward()
        lk.no_grad(function() ddp.module[3].bias:sub_(ddp.module[3].bias.grad) end)
      end,
    }
    for text, ending in pairs(endings) do
      local result = job.attempt(2, function(rank)
        ending(rank)
        if rank == 0 then
          collectgarbage()
          collectgarbage()
        end
      end)
      assert.equal(1, result.status, result.output)
      expect.contains(result.stderr, "at exit: the replicas have drifted apart", text)
    end
  end)
end)

describe("a parameter outside the wrapper #device", function()
  it("is named if it shares an optimizer or a backward with it, unless it stays equal or is per_rank", function()
    job.on_ranks(2, function(rank, _, device)
      local function train(how)
        local ddp, temperature = nn.DDP(replicas.model()), nn.Parameter(lk.ones({}, { device = device }))
        local groups = { { params = ddp:parameters() }, { params = { temperature }, per_rank = how == "per_rank" } }
        local optimizers = how == "apart" and { optim.SGD({ groups[1] }), optim.Adam({ groups[2] }) }
          or { optim.SGD(groups, { lr = 0.1 }) }
        for step = 1, 3 do
          ((ddp((replicas.batch(step))) * temperature - rank) ^ 2):mean():backward()
          if how == "averaged" then
            dist.all_reduce(temperature.grad, { op = "avg" })
          end
          for _, optimizer in ipairs(optimizers) do
            optimizer:step()
            optimizer:zero_grad()
          end
        end
        lk.synchronize()
      end
      expect.raises(function() train("together") end, "temperature (number 1 in group 2 of SGD) on rank 1",
        "outside any DDP")
      expect.raises(function() train("apart") end, "temperature (number 1 in group 1 of Adam)", "outside any DDP")
      train("averaged")
      train("per_rank")
    end)
  end)

  it("is named at the first step if a Loader shares the data and nothing averages its gradient", function()
    job.on_ranks(2, function(_, _, device)
      local rows = lk.arange(0, 320):reshape({ 8, 40 }):float():sin()
      local function train(model, options, after_backward)
        local opt = optim.SGD(model:parameters(), options)
        for x in lk.data.Loader({ rows }, { batch_size = 2 }):epoch() do
          opt:zero_grad()
          local loss = model(x:to(device)):square():sum()
          loss:backward()
          after_backward(model, loss)
          opt:step()
        end
      end
      local model = replicas.model()
      local function log(_, loss) dist.all_reduce(loss:detach()) end
      expect.raises(function() train(model, {}, log) end, "never wrapped", "model.0.weight", "on rank 1", "per_rank")
      expect.equal(replicas.model()[3].bias:tolist(), model[3].bias)
      train(replicas.model(), { per_rank = true }, log)
      train(replicas.model(), {}, function(own)
        for _, parameter in ipairs(own:parameters()) do
          dist.all_reduce(parameter.grad, { op = "avg" })
        end
      end)
    end)
  end)
end)

describe("a buffer that each rank updates from its own rows #device", function()
  it("is named, unless it stays equal, is batch normalisation's, or broadcast_buffers is given", function()
    job.on_ranks(2, function(rank, _, device)
      local function train(options, in_forward, in_loop)
        local model = models.scalars({ "w" }, function(self, x)
          lk.no_grad(in_forward, self, x)
          return (self.w * x):sum()
        end, device)
        model:register_buffer("usage", lk.zeros({ 1 }, { device = device }))
        model:register_buffer("spread", lk.ones({ 1 }, { device = device }))
        local ddp = nn.DDP(model, options)
        for step = 1, in_loop and 3 or 1 do
          ddp(lk.tensor({ { step }, { 3 * rank } }, { device = device })):backward()
          if in_loop then
            in_loop(model)
          end
        end
        lk.synchronize()
        return model.usage:item()
      end
      local function count(self, x) self.usage:add_(x:sum()) end
      expect.raises(function() train(nil, count) end, "buffer usage on rank 1", "broadcast_buffers = true")
      expect.raises(function() train(nil, function(self, x) self.spread = x[2] end) end, "buffer spread")
      expect.raises(function() train(nil, type, function(model) model.usage:add_(rank) end) end, "buffer usage")
      assert.equal(1, train({ broadcast_buffers = true }, count))
      assert.equal(1 + 3 * rank, train({ broadcast_buffers = false }, count))
      assert.equal(5, train(nil, function(self, x) self.usage:add_(dist.all_reduce(x:sum())) end))
      assert.equal(3, train(nil, type, function(model) return rank == 0 and model.usage:add_(1) end) + rank)
      local function evaluate(model) return rank == 0 and lk.no_grad(model, lk.ones({ 1 }, { device = device })) end
      assert.equal(6, train(nil, function(self) self.usage:add_(1) end, evaluate) + rank)
      local function normalise(self, x) F.batch_norm(x, self.usage, self.spread, { training = true }) end
      expect.close(0.05, train(nil, normalise))
    end)
  end)
end)

describe("a gradient that is not finite #device", function()
  it("stops the step before any weight changes, and the error names its rank", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/state"
    job.on_ranks(2, function(rank)
      local function step(ddp, opt, bad, skips)
        local x, y = replicas.batch(1)
        x[2][5] = rank == 1 and bad or 0
        opt:zero_grad()
        F.mse_loss(ddp(x), y):backward()
        if not skips or nn.utils.clip_grad_norm_(ddp:parameters(), 1):isfinite():item() then
          opt:step()
        end
        dist.save_checkpoint(path, { model = ddp })
      end
      local ddp, opt = replicas.trainer()
      step(ddp, opt, 0)
      local before, good = ddp.module[3].weight:tolist(), process.read_file(path)
      for _, bad in ipairs({ 0 / 0, math.huge }) do
        expect.raises(function() step(ddp, opt, bad) end, "a NaN", "arose on rank 1", "check_finite = false")
        expect.equal(before, ddp.module[3].weight)
        assert.equal(good, process.read_file(path))
        step(ddp, opt, bad, true)
        good = process.read_file(path)
      end
      step(ddp, opt, 0)

      ddp, opt = replicas.trainer({ check_finite = false })
      replicas.train(ddp, opt, 2, { between = function() ddp.module[3].bias.grad:fill_(0 / 0) end })
      assert.is_false(ddp.module[3].bias:isfinite():item())
    end)
  end)

  it("is found in any element and dtype, on one rank too", function()
    job.on_ranks(1, function(_, _, device)
      for _, dtype in ipairs({ "float16", "bfloat16", "float32", "float64" }) do
        local ddp = nn.DDP(nn.Linear(9001, 1, { dtype = dtype, device = device }))
        local opt, weight = optim.SGD(ddp:parameters(), { lr = 0 }), ddp.module.weight
        ddp(lk.full({ 9001 }, 60000, { dtype = dtype, device = device })):backward()
        opt:step()
        for _, place in ipairs({ 1, 4097, 9001 }) do
          weight.grad[1][place] = -math.huge
          expect.raises(function()
            opt:step()
            lk.synchronize()
          end, "gradient of weight holds a NaN or an infinity")
          weight.grad[1][place] = 0
        end
      end
    end)
  end)
end)
