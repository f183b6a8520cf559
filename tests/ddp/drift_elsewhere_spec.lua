-- Comparing replicas in a captured step, and across hosts.
local capture = require("backends.capture")
local crowd = require("hosts.crowd")
local expect = require("support.expect")
local gpu = require("backends.gpu")
local job = require("support.job")
local needs = require("support.needs")
local process = require("support.process")
local replicas = require("ddp.replicas")
local lk = require("lockstep")
local F = lk.nn.functional

--- A step through `wrap`, with whatever `inside` does to the model before the optimizer steps.
local function trainer(wrap, inside)
  local ddp, opt = replicas.trainer()
  local step = wrap(function(x, y)
    opt:zero_grad()
    F.mse_loss(ddp(x), y):backward()
    if inside then
      inside(ddp, x, y)
    end
    opt:step()
  end)
  return step, ddp, opt
end

describe("comparing replicas under lk.capture #device", function()
  local on_cuda, on_simulator = gpu.spec_makers(it, pending)

  on_cuda("names a setting, a write and a NaN that first come in a replay", function()
    job.on_ranks(2, function(rank)
      local faults = {
        ["lr differed"] = function(_, opt) opt.param_groups[1].lr = 0.125 + rank end,
        ["0.weight on rank 1"] = function(ddp) return rank == 0 and ddp.module[1].weight:detach()[29][7]:add_(1) end,
        ["arose on rank 1"] = function(_, _, x) x[1][1] = rank == 1 and 0 / 0 or 0 end,
      }
      for text, fault in pairs(faults) do
        local runs = capture.compare(function(wrap)
          local step, ddp, opt = trainer(wrap)
          expect.raises(function()
            for i = 1, 7 do
              local x, y = replicas.batch(i)
              if i == 6 then
                fault(ddp, opt, x)
              end
              lk.sleep(i == 7 and rank == 0 and 0.1 or 0) -- so that rank 1's wait is long enough to be looked into
              step(x, y)
            end
            lk.synchronize()
          end, text)
          return ddp:state_dict()
        end)
        assert.is_true(runs <= 4)
      end
    end, { timeout = 120 })
  end)

  on_cuda("replays a sharpness-aware step, a changing rate, and writes between the calls", function()
    job.on_ranks(2, function(rank)
      local runs = capture.compare(function(wrap)
        local step, ddp, opt = trainer(wrap, function(model, x, y)
          local weight = model.module[1].weight:detach()
          local kept = weight:clone()
          weight:add_(x:mean())
          F.mse_loss(model(x), y):backward()
          weight:copy_(kept)
        end)
        for i = 1, 8 do
          opt.param_groups[1].lr = 0.1 / i
          step(replicas.batch(i))
          if rank == i % 2 then
            ddp.module[3].weight:detach():mul_(1)
          end
        end
        return ddp:state_dict()
      end)
      assert.is_true(runs <= 4)
    end, { timeout = 120 })
  end)

  on_simulator("adds no host wait to a step whose weights and buffers are written #simulator", function()
    local result = job.on_ranks(2, function(_, _, device)
      local ddp, opt = replicas.trainer()
      local x, y = replicas.batch(1)
      ddp.module:register_buffer("steps", lk.zeros({}, { device = device }))
      for _, part in ipairs({ "cold", "warm" }) do
        gpu.begin_part(part)
        for _ = 1, 3 do
          F.mse_loss(ddp(x), y):backward()
          opt:step()
          ddp.module[1].weight:detach():clamp_(-1, 1)
          ddp.module.steps:add_(1)
        end
        gpu.begin_part("read")
        lk.synchronize()
      end
    end, gpu.TRACED)
    for rank = 0, 1 do
      local parts = gpu.traced_calls(result, rank)
      assert.same({ true, false }, { parts.read["host wait"] > 0, parts.warm["host wait"] ~= nil })
    end
  end)
end)

describe("comparing replicas across hosts", function()
  needs(it, pending, crowd.has_gloo, "Lockstep was built without Gloo")("names drift at the next step and at exit",
    function()
      local folder <close> = process.folder()
      local script = folder.write("script.lua", crowd.PRELUDE .. [[
        local replicas = require("ddp.replicas")
        local function train(steps)
          local ddp, opt = replicas.trainer()
          opt.param_groups[1].weight_decay = dist.rank() * steps
          replicas.train(ddp, opt, steps)
        end
        expect.raises(function() train(2) end, "weight_decay was 2 on rank 1")
        train(1)]])
      local result = crowd.spread(2, { process.lockstep, "run", "-n", 1, script }, {})
      assert.equal(1, result.status, result.output)
      expect.contains(result.stderr, "at exit: the replicas have drifted apart", "weight_decay was 1 on rank 1")
    end)
end)
