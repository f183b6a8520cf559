local capture = require("backends.capture")
local expect = require("support.expect")
local gpu = require("backends.gpu")
local job = require("support.job")
local models = require("support.models")
local process = require("support.process")
local lk = require("lockstep")
local nn, F, optim, dist = lk.nn, lk.nn.functional, lk.optim, lk.dist

local function trainer(model, wrap, options)
  local ddp = nn.DDP(model, options or { bucket_cap_mb = 0.00005 })
  local optimizer = optim.AdamW(ddp:parameters(), { lr = 0.05 })
  return wrap(function(x, y)
    optimizer:zero_grad()
    local loss = dist.global_mean(F.cross_entropy(ddp(x), y, { reduction = "sum" }), #x)
    loss:backward()
    optimizer:step()
    return loss
  end), ddp, optimizer
end

--- A captured step of w = w - mean(x).
local function descent(device, inside)
  local ddp = nn.DDP(models.scale(device))
  local optimizer = optim.SGD(ddp:parameters(), { lr = 1 })
  local step = lk.capture(function(x, ...)
    optimizer:zero_grad()
    local y = ddp(x);
    (inside and inside(y, ...) or y):backward()
    optimizer:step()
  end)
  return step, ddp, optimizer
end

describe("lk.capture on several ranks #device", function()
  local on_cuda, on_simulator = gpu.spec_makers(it, pending)

  for ranks, schedule in ipairs({ "random", "lazy", "eager" }) do
    on_cuda(("trains as ordinary calls do on %d, as one rank's shape varies (%s)"):format(ranks, schedule), function()
      job.on_ranks(ranks, function(rank, _, device)
        assert.equal(4, capture.compare(function(wrap)
          local model = nn.Sequential(capture.model(device), nn.SyncBatchNorm(2):to(device), nn.Dropout(0.2))
          local step, ddp, optimizer = trainer(model, wrap)
          local losses, grads, calls = {}, {}, dist.stats().collectives
          for i = 1, 10 do
            losses[i] = step(capture.batch(i, device, rank == 0 and i % 3 == 1 and i > 1 and 3 or 4))
            grads[i] = model[1][1].bias.grad
          end
          assert.is_true(#ddp:buckets() > 1)
          local counts = { ddp:stats().reductions, ddp:stats().backwards, dist.stats().collectives - calls }
          return { losses, grads, model:state_dict(), optimizer:state_dict(), ddp:used_map(), counts }
        end))
      end, { env = { LOCKSTEP_SIM_SCHEDULE = schedule }, timeout = 120 })
    end)
  end

  on_cuda("accumulates under no_sync, with a used map, a hook and --check-replicas", function()
    job.on_ranks(2, function(_, _, device)
      local runs = capture.compare(function(wrap)
        local ddp = nn.DDP(capture.model(device), { find_unused_parameters = true })
        ddp:register_comm_hook(function(bucket)
          return dist.all_reduce(bucket.buffer, { op = "avg", async = true })
        end)
        local optimizer = optim.SGD(ddp:parameters(), { lr = 0.3 })
        local accumulate = wrap(function(x, y)
          F.cross_entropy(ddp(x), y):backward()
        end)
        for i = 1, 8 do
          ddp:no_sync(accumulate, capture.batch(i, device))
          expect.raises(function() optimizer:step() end, "was never reduced")
          accumulate(capture.batch(-i, device))
          optimizer:step()
          optimizer:zero_grad()
        end
        return { ddp:state_dict(), ddp:used_map() }
      end)
      assert.is_true(runs <= 7)
    end, { flags = { "--check-replicas", "5" }, timeout = 120 })
  end)

  on_cuda("resumes from a checkpoint, and takes part in a join", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/state"
    job.on_ranks(2, function(rank, _, device)
      local runs = capture.compare(function(wrap)
        local step, ddp, optimizer = trainer(nn.Sequential(capture.model(device), nn.Dropout(0.2)), wrap)
        local losses = {}
        for i = 1, 11 do
          losses[i] = step(capture.batch(i, device))
          if i == 4 or i == 6 then
            (i == 4 and dist.save_checkpoint or dist.load_checkpoint)(path, { model = ddp, optimizer = optimizer })
          end
        end
        local descend = wrap(function(x)
          optimizer:zero_grad()
          ddp(x):sum():backward()
          optimizer:step()
        end)
        for i = 1, 3 do
          descend((capture.batch(i, device)))
        end
        ddp:join(function()
          for i = 1, 1 + rank do
            descend((capture.batch(i, device)))
          end
        end, { optimizer = optimizer })
        return { losses, ddp:state_dict() }
      end)
      assert.is_true(runs <= 4)
    end, { timeout = 120 })
  end)

  on_cuda("applies no step whose backward failed on a rank while it was captured", function()
    job.on_ranks(2, function(rank, _, device)
      local unwatched = debug.getregistry -- a count that lk.capture saw would keep it from capture
      local step, ddp = descent(device, function(y)
        local calls = (unwatched().calls or 0) + 1
        unwatched().calls = calls
        y:register_hook(function()
          assert(calls < 2 or rank == 0, "no gradient today")
        end)
        return y
      end)
      step(lk.ones({}, { device = device }))
      expect.raises(function()
        step(lk.ones({}, { device = device }))
        lk.synchronize()
      end, rank == 1 and "no gradient today" or "on rank 1 an earlier backward failed")
      expect.equal(0, ddp.module.w)
    end, { timeout = 120 })
  end)

  on_cuda("applies no replay from one that failed on a rank, until that is reported", function()
    job.on_ranks(2, function(rank, _, device)
      local step, ddp = descent(device, function(y, place)
        return y * lk.ones({ 1 }, { device = device }):index_select(1, place):sum()
      end)
      local function take_step(place)
        step(lk.ones({}, { device = device }), lk.full({ 1 }, place, { dtype = "int64", device = device }))
      end
      for _, place in ipairs({ 0, 0, 0, 7 * rank, 0 }) do
        take_step(place)
      end
      expect.raises(lk.synchronize, rank == 1 and "index 7" or "an earlier backward failed")
      expect.equal(-2, ddp.module.w)
      for _ = 1, 3 do
        take_step(0)
      end
      expect.equal(-5, ddp.module.w)
    end, { timeout = 120 })
  end)

  for deed, case in pairs({
    ["ends early"] = { function() end, "rank 1 finished its script while others wait for it" },
    ["steps with no backward"] = {
      function(step, optimizer)
        optimizer:step()
        step()
      end,
      "backward 4, step 5",
    },
    ["makes another call"] = { function() dist.barrier() end, "lk.capture, whose function these ranks must call" },
  }) do
    on_cuda(("names a rank that %s between replays"):format(deed), function()
      local result = job.attempt(2, function(rank, _, device)
        local descend, _, optimizer = descent(device)
        local function step()
          descend(lk.ones({}, { device = device }))
        end
        for _ = 1, 3 do
          step()
        end
        (rank == 1 and case[1] or step)(step, optimizer)
        lk.synchronize()
      end, { timeout = 120 })
      assert.equal(1, result.status)
      expect.contains(result.stderr, case[2], "capture_ranks_spec.lua:")
    end)
  end

  for moment, calls in pairs({ captured = 1, replayed = 3 }) do
    on_cuda(("gives up a step that is %s when a rank is killed, and applies none of it"):format(moment), function()
      local result = job.attempt(2, function(rank, _, device)
        local step, ddp = descent(device, function(y)
          return dist.all_gather(y):mean()
        end)
        local x = lk.ones({}, { device = device })
        for _ = 1, calls do
          step(x)
        end
        lk.synchronize()
        dist.fault({ action = "kill", rank = 1, at = 1 })
        local message = expect.raises(function()
          step(x)
          ddp.module.w:item()
        end)
        print(("rank %d gave up: %s"):format(rank, message))
      end, { timeout = 120 })
      assert.equal(1, result.status)
      expect.contains(result.output, "rank 0 gave up", "rank 1 failed while others wait", "all_gather")
    end)
  end

  on_cuda("keeps a replay's collectives behind an async call from before it", function()
    job.on_ranks(2, function(rank, _, device)
      local add = lk.capture(function(x)
        return dist.all_reduce(x * 2)
      end)
      for i = 1, 5 do
        local earlier = lk.full({ 3 }, rank + i, { device = device })
        local handle = dist.all_reduce(earlier, { async = true })
        if rank == 0 then
          handle:wait()
        end
        expect.equal(4 * i, add(lk.full({}, i, { device = device })))
        handle:wait()
        expect.equal(2 * i + 1, earlier[1])
      end
    end, { env = { LOCKSTEP_SIM_SCHEDULE = "lazy" }, timeout = 120 })
  end)

  on_cuda("lets a prompt read tensors in a capture, and replays nothing that is typed", function()
    local folder <close> = process.folder()
    local script = folder.write("script.lua", [[
      local lk = require "lockstep"
      local w, unwatched = lk.zeros({}, { device = lk.dist.device() }), debug.getregistry
      local step = lk.capture(function()
        w:add_(1)
        unwatched().calls = (unwatched().calls or 0) + 1
        if unwatched().calls == 2 then lk.breakpoint() end
        lk.dist.all_reduce(w)
      end)
      for _ = 1, 5 do step() end
      print("finally", w:item(), unwatched().calls)
    ]])
    local command = { process.lockstep, "shell", "-n", "2", "--device", "cuda", "--share-gpu", script }
    local result = process.run(command, { input = "w:item()\nw:zero_():item()\n:continue\n", timeout = 120 })
    assert.equal(0, result.status, result.output)
    expect.contains(result.output, "[0-1] 3.0\n[0-1] 0.0\n", "finally\t14.0\t3")
  end)

  on_cuda("refuses the calls that a replay could not make", function()
    job.on_ranks(2, function(rank, _, device)
      local x = lk.ones({}, { device = device })
      local ddp = nn.DDP(models.linear({ "a", "b" }, device), { find_unused_parameters = true })
      for fragment, misdeed in pairs({
        ["cannot make a call on the CPU (barrier)"] = function() dist.barrier() end,
        ["cannot send or receive"] = function() (rank == 0 and dist.send or dist.recv)(x, 1 - rank) end,
        ["must wait for its async calls"] = function() dist.all_reduce(x * 2, { async = true }) end,
        ["cannot leave b without a gradient"] = function() ddp({ a = x }):backward() end,
      }) do
        local captured = lk.capture(function()
          x:mul_(1)
          misdeed()
        end)
        captured()
        expect.raises(captured, fragment)
        expect.equal(2, dist.all_reduce(x:clone()))
      end
    end, { timeout = 120 })
  end)

  on_simulator("replays a step in one launch, with no host wait #simulator", function()
    local result = job.on_ranks(2, function(_, _, device)
      local step = trainer(capture.model(device), lk.capture)
      local x, y = capture.batch(1, device)
      for _, part in ipairs({ "cold", "warm" }) do
        gpu.begin_part(part)
        for _ = 1, 4 do
          step(x, y)
          collectgarbage()
        end
        gpu.begin_part("read")
        lk.synchronize()
      end
    end, gpu.TRACED)
    for rank = 0, 1 do
      local parts = gpu.traced_calls(result, rank)
      assert.same({ 1, { cudaGraphLaunch = 4 } }, { parts.cold.cudaStreamBeginCapture, parts.warm })
    end
  end)
end)
