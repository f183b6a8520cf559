-- Means whose counts differ between ranks. The reference is one process on the whole batch.
local expect = require("support.expect")
local job = require("support.job")
local models = require("support.models")
local lk = require("lockstep")
local nn, F, dist = lk.nn, lk.nn.functional, lk.dist

--- The same rows in every process. Labels of -100 are padding.
local function data(rows, device, seed)
  lk.manual_seed(seed or 5)
  local x, y = lk.randn({ rows, 6 }), lk.randint(0, 4, { rows })
  return x:to(device), y:masked_fill(lk.rand({ rows }):lt(0.3), -100):to(device)
end

local function share(tensor, sizes)
  local first = 1
  for rank = 1, dist.rank() do
    first = first + sizes[rank]
  end
  return tensor:narrow(1, first, sizes[dist.rank() + 1])
end

local function gradients(model)
  local parts = {}
  for i, parameter in ipairs(model:parameters()) do
    parts[i] = parameter.grad:flatten()
  end
  model:zero_grad()
  return lk.cat(parts):tolist()
end

local function penalty(model)
  return model:parameters()[1]:square():mean() * 0.1
end

--- Each is a loss of a model, rows and labels, that one process and several ranks write in the same way.
local function losses(device)
  local weight = lk.tensor({ 0.5, 0, 3, 1 }, { device = device })
  local function ce(model, x, y) return F.cross_entropy(model(x), y) end
  return {
    padding = ce,
    elements = function(model, x) return model(x):sin():mean() end,
    column = function(model, x) return model(x):narrow(2, 1, 1):square():mean(1):mean() end,
    rows = function(model, x) return model(x):square():mean(2):mean():mean() end,
    classes = function(model, x, y) return F.cross_entropy(model(x), y, weight, { label_smoothing = 0.1 }) end,
    nll = function(model, x, y) return F.nll_loss(model(x):log_softmax(2), y, weight) end,
    probabilities = function(model, x) return F.cross_entropy(model(x), x:narrow(2, 1, 4):softmax(2)) end,
    elementwise = function(model, x)
      local z, target = model(x), x:narrow(2, 1, 4):sigmoid()
      return F.mse_loss(z, target) + F.l1_loss(z, target) - F.binary_cross_entropy_with_logits(z, target) / 3
    end,
    one_line = function(model, x, y)
      local z = model(x)
      return (F.cross_entropy(z, y) + F.cross_entropy(z * 2, y, weight) + F.cross_entropy(-z, y:clamp_min(0))) / 3
    end,
    blended = function(model, x, y) return ce(model, x, y):lerp(model(x):square():mean(), 0.3) end,
    without_nan = function(model, x) return model(x):square():masked_fill(x:narrow(2, 1, 4):gt(0), 0 / 0):nanmean() end,
    regularised = function(model, x, y) return 0.5 * ce(model, x, y) + penalty(model) end,
    in_place = function(model, x, y) return ce(model, x, y):add_(model(x):mean(), { alpha = 2 }):div_(4) end,
    stacked = function(model, x, y) return lk.stack({ ce(model, x, y), model(x):exp():mean() }):mean() end,
    tensor_factors = function(model, x, y)
      local terms = lk.stack({ ce(model, x, y), model(x):exp():mean() }):to("float64")
      return (terms * weight:narrow(1, 3, 2)):sum() * lk.tensor(1024, { device = device }) / 1000
    end,
    broadcast = function(model, x) return (model(x):sum(2) + model(x):square():mean()):mean() end,
    checkpointed = function(model, x, y)
      return lk.autograd.checkpoint(function(z) return F.cross_entropy(z, y) * lk.full({}, 2, { device = device }) end,
        model(x))
    end,
  }
end

local Scored = nn.Module:extend("Scored")

function Scored:init(model) self.model = model end

function Scored:forward(x, y) return { loss = F.cross_entropy(self.model(x), y) } end

describe("means under DDP #device", function()
  it("give the gradient of one process, however the rows are shared", function()
    job.on_ranks(3, function(rank, world, device)
      local alone, ddp = models.perceptron(0, device), nn.DDP(models.perceptron(0, device))
      local x, y = data(12, device)
      y[1], y[2] = 1, -100 -- a share that weighs nothing, and one that is all padding
      local kinds = losses(device)
      local names = {}
      for name in pairs(kinds) do
        names[#names + 1] = name
      end
      table.sort(names)
      for _, name in ipairs(names) do
        kinds[name](alone, x, y):backward()
        local expected = gradients(alone)
        for _, sizes in ipairs({ { 1, 1, 10 }, { 7, 0, 5 } }) do
          kinds[name](ddp, share(x, sizes), share(y, sizes)):backward()
          local ok, message = pcall(expect.close, expected, gradients(ddp), 1e-5)
          assert(ok, name .. ": " .. tostring(message))
        end
      end

      local sizes = { 5, 4, 3 }
      local own_x, own_y = share(x, sizes), share(y, sizes)
      kinds.padding(alone, x, y):backward()
      local expected = gradients(alone)
      local scored = nn.DDP(Scored(models.perceptron(0, device)))
      scored(own_x, own_y).loss:backward()
      expect.close(expected, gradients(scored), 1e-5)

      -- A script's own weights are not applied twice.
      local counted = own_y:ne(-100):sum():to("float32")
      local factor = counted * world / dist.all_reduce(counted:clone())
      for _, scale in ipairs({ factor, factor:item() }) do
        (kinds.padding(ddp, own_x, own_y) * scale):backward()
        expect.close(expected, gradients(ddp), 1e-5)
      end
      kinds.padding(ddp, own_x, own_y):backward({ gradient = factor })
      expect.close(expected, gradients(ddp), 1e-5)
      kinds.elements(alone, x):backward()
      expected = gradients(alone)
      for _, rows in ipairs({ #own_x, lk.tensor(#own_x, { device = device }) }) do
        (rows * ddp(own_x):sin() * world / #x):mean():backward()
        expect.close(expected, gradients(ddp), 1e-5)
      end

      -- Each rank scores its rows against everyone's.
      local labels = lk.arange(0, 12, { device = device })
      local function contrast(model, a, own_labels, gather)
        local z = model(a)
        return F.cross_entropy(z:matmul(gather(z:tanh()):t()), own_labels) + penalty(model)
      end
      contrast(alone, x, labels, function(z) return z end):backward()
      expected = gradients(alone)
      for _, split in ipairs({ sizes, { 12, 0, 0 } }) do
        contrast(ddp, share(x, split), share(labels, split), dist.all_gather):backward()
        expect.close(expected, gradients(ddp), 1e-5)
      end

      -- A mean of each sequence's mean is right as it is, and so is a stack of any number of them.
      local function sequence(model, i) return model(x:narrow(1, 1, i + 1)):square():mean() end
      local total, own, stack = 0, 0, {}
      for i = 1, 6 do total = total + sequence(alone, i) / 6 end
      for i = 2 * rank + 1, 2 * rank + 2 do own = own + sequence(ddp, i) / 2 end
      total:backward()
      expected = gradients(alone)
      own:backward()
      expect.close(expected, gradients(ddp), 1e-5)
      for i = ({ 1, 2, 3 })[rank + 1], ({ 1, 2, 6 })[rank + 1] do stack[#stack + 1] = sequence(ddp, i) end
      lk.stack(stack):mean():backward()
      expect.close(expected, gradients(ddp), 1e-5)
    end)
  end)

  it("give no NaN when a rank has no rows, whatever the layers", function()
    job.on_ranks(2, function(rank, _, device)
      for _, case in ipairs({
        { { 2, 1, 6, 6 }, function()
          return nn.Sequential(nn.Conv2d(1, 3, 3), nn.SyncBatchNorm(3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(),
            nn.Linear(12, 4))
        end },
        { { 2, 1, 6, 6 }, function()
          return nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.AvgPool2d(4), nn.Flatten(), nn.Linear(2, 4))
        end },
        { { 2, 3, 8 }, function()
          local block = nn.Module()
          block.norm = nn.LayerNorm(8)
          block.recurrent = nn.LSTM(8, 4, { batch_first = true })
          function block:forward(x)
            local heads = self.norm(x):unsqueeze(2)
            return self.recurrent(F.scaled_dot_product_attention(heads, heads, heads):squeeze(2)):mean(2)
          end

          return block
        end },
        { { 2, 3 }, function()
          return nn.Sequential(nn.Embedding(2, 2), nn.Flatten(), nn.BatchNorm1d(6), nn.Linear(6, 4))
        end },
      }) do
        local function make()
          lk.manual_seed(0)
          return case[2]():to(device)
        end
        local alone, ddp = make(), nn.DDP(make())
        local x = #case[1] == 2 and lk.tensor({ { 0, 1, 0 }, { 1, 0, 1 } }, { dtype = "int64" }) or lk.randn(case[1])
        local y = lk.arange(0, 2, { device = device })
        F.cross_entropy(alone(x:to(device)), y):backward()
        F.cross_entropy(ddp(x:to(device):narrow(1, 1, 2 - 2 * rank)), y:narrow(1, 1, 2 - 2 * rank)):backward()
        expect.close(gradients(alone), gradients(ddp), 1e-4)
      end
    end)
  end)

  require("backends.gpu").spec_makers(it, pending)("follow the counts on the device in a captured step", function()
    job.on_ranks(2, function(_, _, device)
      local alone, ddp = models.perceptron(0, device), nn.DDP(models.perceptron(0, device))
      local step, count_runs = require("backends.capture").counted(function(x, y)
        ddp:zero_grad()
        F.cross_entropy(ddp(x), y):backward()
      end)
      local accumulate = lk.capture(function(x, y) F.cross_entropy(ddp(x), y):backward() end)
      for seed = 1, 8 do
        local x, y = data(16, device, seed)
        F.cross_entropy(alone(x), y):backward()
        step(share(x, { 8, 8 }), share(y, { 8, 8 }))
        expect.close(gradients(alone), gradients(ddp), 1e-5)
      end
      assert.is_true(count_runs() < 5)

      local x, y = data(8, device)
      local function window(last)
        for i = 1, 4 do ddp:no_sync(accumulate, x, i == 4 and last or y) end
        ddp:sync()
        lk.synchronize()
        ddp:zero_grad()
      end
      for _ = 1, 3 do window(y) end
      expect.raises(function() window(dist.rank() == 0 and y or y:clamp_min(0)) end, "during no_sync")
      window(y)
    end)
  end)

  it("keep their bits when the counts are equal, and are left alone on request", function()
    job.on_ranks(3, function(rank, _, device)
      for _, dtype in ipairs({ "float32", "float64", "bfloat16" }) do
        local items = nn.DDP(models.perceptron(0, device):to(dtype))
        local ranks = nn.DDP(models.perceptron(0, device):to(dtype), { average = "ranks" })
        local x, y = data(7, device, rank)
        local weight = lk.full({ 4 }, 0.1, { device = device, dtype = dtype })
        for _, model in ipairs({ items, ranks }) do
          local z, labels = model(x:to(dtype)), y:clamp_min(0)
          local loss = F.cross_entropy(z, labels, weight) / 3 + z:sin():mean() * 0.7 + F.nll_loss(z, labels)
          loss:backward()
        end
        assert.same(gradients(ranks), gradients(items))
      end
      local x = lk.full({ rank + 1 }, 3 * rank, { device = device })
      for average, expected in pairs({ [1] = { "items", 4 }, [2] = { "ranks", 3 } }) do
        local ddp = nn.DDP(models.scale(device), { average = expected[1] })
        ddp(x):mean():backward()
        assert.same({ average, expected[2] }, { average, gradients(ddp)[1] })
      end

      -- Ranks that run different terms still meet, and nothing is weighted by a count that is not its own.
      local ddp = nn.DDP(models.scale(device))
      local z = ddp(x)
      local loss = rank == 0 and z:sum() or rank == 1 and z:mean()
        or z:mean()
      loss:backward()
      expect.close({ 3 }, gradients(ddp))
    end)
  end)

  it("follow each wrapper's group, and the active ranks of a join", function()
    job.on_ranks(4, function(rank, _, device)
      local halves = { dist.new_group({ 0, 1 }), dist.new_group({ 2, 3 }) }
      local wide, beside = nn.DDP(models.scale(device)), nn.DDP(models.scale(device))
      local narrow = nn.DDP(models.scale(device), { process_group = halves[rank // 2 + 1] })
      local x = lk.full({ rank + 1 }, rank, { device = device })
      local loss = beside(wide(x)):mean() + narrow(x):mean()
      loss:backward()
      expect.close({ 2, 2, rank < 2 and 2 / 3 or 18 / 7 },
        { gradients(wide)[1], gradients(beside)[1], gradients(narrow)[1] })

      -- Rank r takes r + 1 steps, so the third is over 3 rows of 2 and 4 rows of 3.
      for _, by_active in ipairs({ true, false }) do
        wide:join(function()
          beside:join(function()
            for step = 1, rank + 1 do
              beside(wide(x)):mean():backward()
              local found = { gradients(wide)[1], gradients(beside)[1] }
              local third = by_active and 18 / 7 or 9 / 7
              if step == 3 then expect.close({ third, third }, found) end
            end
          end, { divide_by_active = by_active })
        end, { divide_by_active = by_active })
      end
    end)
  end)

  it("are named when their counts differ during no_sync", function()
    job.on_ranks(2, function(rank, _, device)
      local ddp = nn.DDP(models.scale(device))
      local function mean(rows, value) return ddp(lk.full({ rows }, value or 1, { device = device })):mean() end
      local line = "means_spec.lua:" .. debug.getinfo(1, "l").currentline - 1
      local function window(...)
        for _, rows in ipairs({ ... }) do
          ddp:no_sync(function() mean(rows):backward() end)
        end
      end
      local function is_named(finish)
        expect.raises(function()
          finish()
          lk.synchronize()
        end, "rank 0 and rank 1", line, "no_sync", "dist.global_mean", 'average = "ranks"')
        assert.is_nil(ddp.module.w.grad)
      end
      window(2 + rank, 3 - rank)
      is_named(function() mean(2):backward() end)
      window(2 + rank)
      is_named(function() ddp:sync() end)

      -- Equal counts in the window, a window that was zeroed, and a script's own weights are all right.
      window(2, 3)
      mean(1 + 2 * rank, 4 * rank):backward()
      expect.close({ 5 }, gradients(ddp))
      window(2 + rank)
      ddp:zero_grad()
      window(table.unpack({ 2, 2, 2 }, 1, 1 + 2 * rank))
      ddp:sync()
      expect.close({ 2 }, gradients(ddp))
      ddp:no_sync(function() (mean(1 + 2 * rank, 4 * rank) * (1 + 2 * rank) / 4):backward() end)
      local last = mean(2) * 2 / 4
      last:backward()
      expect.close({ 2 }, gradients(ddp))

      local many = assert(load("local z = ... return 0" .. (" + z:mean()\n"):rep(40)))
      many(ddp(lk.ones({ 2 }, { device = device }))):backward()
      expect.close({ 40 }, gradients(ddp))
      expect.raises(function()
        many(ddp(lk.ones({ 2 + rank }, { device = device }))):backward()
        lk.synchronize()
      end, "only 32 means")
    end)
  end)

  it("are right or named over a Loader's uneven batch", function()
    job.on_ranks(2, function(_, world, device)
      local ddp = nn.DDP(models.scale(device))
      local function run(rows, loss, options)
        local values = lk.arange(1, 2 * rows + 1, { dtype = "float32" }):reshape({ rows, 2 })
        for x in lk.data.Loader(values, { batch_size = 3, warn_uneven = (options or {}).warn_uneven }):epoch() do
          local function backward() loss(ddp(x:to(device)), #x, rows):backward() end
          if options and options.no_sync then
            ddp:no_sync(backward)
            ddp:sync()
          else
            backward()
          end
          lk.synchronize()
        end
        return gradients(ddp)[1]
      end
      local function over_rows(z, fn)
        local total = z:sum() * 0
        for i = 1, #z do total = total + fn(z[i]) end
        return total
      end

      for _, loss in ipairs({
        function(z) return z:mean() end,
        function(z)
          return z:mean() + ddp.module.w:square():sum() * 0 +
            (ddp.module.w * 0 + 1):reshape({ 1 }):mean():sqrt()
        end,
        function(z, n, all) return z:mean() * (n * world / all) end,
        function(z, _, all) return z:sum() * (world / all / 2) end,
        function(z, n, all) return z:sum() / math.max(2 * n, 1) * (n * world / all) end,
        function(z, _, all) return over_rows(z, lk.mean) * (world / all) end,
        function(z) return dist.global_mean(z:sum(), z:numel()) end,
        function(z, n) return dist.global_mean(over_rows(z, lk.mean), n) end,
        function(z) return dist.all_gather(z):mean():abs() end,
      }) do
        for _, rows in ipairs({ 5, 3, 1 }) do
          expect.close(rows + 0.5, run(rows, loss))
        end
      end
      expect.close(55 / 2, run(5, function(z) return z:sum() end))

      for _, case in ipairs({
        { "by hand", function(z) return z:sum() / z:numel() end, 1 },
        { "by hand", function(z, n) return (z:square() / n):sum() end },
        { "by hand", function(z, n) return z:norm() / n end },
        { "by hand", function(z) return z:square():mean(1):mean() end },
        { "by hand", function(z, n) return over_rows(z, lk.sum) / n end },
        { "constant factors", function(z) return z:mean():sqrt() end, 1 },
        { "several times", function(z, n) return over_rows(z, lk.mean) / n end },
        { "only some ranks", function(z, n) return n > 0 and z:mean() or z:sum() end, 1, true },
        { "not by their shares", function(z, n) return z:mean() / n end },
      }) do
        for _, rows in ipairs({ case[4] and 1 or 5, case[3] }) do
          for _, no_sync in ipairs({ false, true }) do
            expect.raises(function() run(rows, case[2], { no_sync = no_sync }) end, "rank 0 and rank 1", case[1],
              "Loader at ", "means_spec.lua:", "warn_uneven = false")
          end
          run(rows, case[2], { warn_uneven = false })
        end
        run(6, case[2])
      end
      expect.raises(function() run(5, function(z) return z:mean() end, { no_sync = true }) end, "no_sync")
      run(5, function(z) return z:mean() end, { no_sync = true, warn_uneven = false })
    end)
  end)
end)
