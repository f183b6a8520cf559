local job = require("support.job")
local lk = require("lockstep")
local nn, F, dist = lk.nn, lk.nn.functional, lk.dist

--- It returns its input times a weight of 1, after `fn`.
local function wrap(device, fn, options)
  local Through = nn.Module:extend("Through")
  function Through:init()
    self.weight = nn.Parameter(lk.ones({ 1 }, { device = device }))
  end

  function Through:forward(x)
    return fn(x * self.weight)
  end

  return nn.DDP(Through(), options)
end

local function dropout(x)
  return F.dropout(x, { p = 0.5 })
end

--- How many different values the ranks hold, over all of the tensors.
local function count_distinct(...)
  local seen, count = {}, 0
  for _, tensor in ipairs({ ... }) do
    for _, values in ipairs(dist.all_gather_object(tensor:flatten():tolist())) do
      local key = table.concat(values, " ")
      count, seen[key] = count + (seen[key] and 0 or 1), true
    end
  end
  return count
end

describe("draws inside a wrapper's forward #device", function()
  it("differ by rank and by call, and leave the draws outside equal", function()
    job.on_ranks(3, function(rank, _, device)
      local x = lk.ones({ 64 }, { device = device })
      local ddp = wrap(device, dropout)
      lk.manual_seed(5)
      local undisturbed = lk.rand({ 4 })

      lk.manual_seed(5)
      local first = ddp(x)
      assert.equal(9, count_distinct(first, ddp(x), lk.no_grad(ddp, x)))
      ddp(lk.ones({ 100 * rank }, { device = device }))
      assert.is_false(pcall(wrap(device, function(y) error(#dropout(y)) end), x))
      assert.same(undisturbed:tolist(), lk.rand({ 4 }):tolist())
      assert.equal(5, wrap(device, function() return lk.initial_seed() end)(x))

      lk.manual_seed(5)
      assert.same(first:tolist(), ddp(x):tolist())
      lk.manual_seed(6 - rank) -- no rank's substream is that of a neighbouring seed
      assert.equal(3, count_distinct(ddp(x)))

      lk.manual_seed(5)
      assert.equal(1, count_distinct(wrap(device, dropout, { same_draws = true })(x)))
      assert.equal(3, count_distinct(wrap(device, function(y) return dropout(ddp(y) * 0 + 1) end)(x)))
      assert.equal(1, count_distinct(wrap(device, function(y)
        lk.manual_seed(1)
        return dropout(y)
      end)(x)))
    end)
  end)

  it("are repeated by recomputing and by resuming, and are not used up by dist.verify", function()
    job.on_ranks(2, function(rank, _, device)
      local x = lk.ones({ 64 }, { device = device }):requires_grad_()
      local ddp = wrap(device, function(y) return dropout(lk.autograd.checkpoint(dropout, y)) end)
      lk.manual_seed(0)
      for _, model in ipairs({ ddp, function(y) return lk.autograd.checkpoint(ddp, y) end }) do
        local output = model(x)
        output:sum():backward()
        assert.same(output:tolist(), x.grad:tolist())
        assert.equal(2, count_distinct(output))
        x.grad = nil
      end

      local path = dist.broadcast_object(rank == 0 and os.tmpname())
      dist.save_checkpoint(path, {})
      local expected = { ddp(x):tolist(), lk.rand({ 2 }):tolist() }
      lk.manual_seed(9)
      dist.load_checkpoint(path, {})
      local _, report = dist.verify({
        model = ddp, batch = { x:detach() }, quiet = true, loss = function(model, y) return model(y):mean() end,
      })
      assert.equal("random numbers", report.parameters[1].cause)
      assert.same(expected, { ddp(x):tolist(), lk.rand({ 2 }):tolist() })
      os.remove(path)
    end)
  end)

  it("are the same under lk.capture as without it", function()
    job.on_ranks(2, function(rank, _, device)
      local function run(capture)
        local noise, drawn = capture(dropout), {}
        local ddp, sampler = wrap(device, dropout), wrap(device, noise)
        local step, count_runs = capture(function(x)
          local output = ddp(x)
          output:sum():backward()
          return output, lk.rand({ 4 }, { device = device })
        end)
        local x = lk.full({ 64 }, 1 + rank, { device = device })
        lk.manual_seed(0)
        for i = 1, 5 do
          ddp:zero_grad()
          local output, outside = step(x)
          local common, own = lk.no_grad(noise, x), lk.no_grad(sampler, x)
          drawn[i] = { output:tolist(), outside:tolist(), common:tolist(), own:tolist() }
          assert.same({ 2, 1 }, { count_distinct(output:eq(0):long()), count_distinct(outside) })
        end
        return drawn, count_runs
      end
      local drawn, count_runs = run(require("backends.capture").counted)
      assert.same((run(function(fn) return fn end)), drawn)
      assert.is_true(device == "cpu" or count_runs() < 5)
    end)
  end)
end)
