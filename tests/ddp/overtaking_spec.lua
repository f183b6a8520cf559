-- Which nodes a bucket waits for.
local expect = require("support.expect")
local job = require("support.job")
local models = require("support.models")
local lk = require("lockstep")
local nn, dist = lk.nn, lk.dist

--- An identity whose backward averages the gradient over `group`, and logs how many buckets have started by then.
local function averaging(group, communicates, log)
  return lk.autograd.Function({
    communicates = communicates,
    forward = function(_, x) return x end,
    backward = function(_, grad)
      log[#log + 1] = log.ddp:stats().reductions - log.before
      return dist.all_reduce(grad, { group = group, op = "avg" })
    end,
  })
end

local function wrap(log, device, forward, options)
  log.ddp = nn.DDP(models.scalars({ "a", "b", "c" }, forward, device), options or { bucket_cap_mb = 0 })
  return function(x, ...)
    log.before = log.ddp:stats().reductions
    log.ddp:zero_grad()
    log.ddp(x, ...):backward()
  end
end

describe("A bucket #device", function()
  it("waits for a node of its own group or of an unknown one, but not for one of another group", function()
    job.on_ranks(2, function(rank, _, device)
      local own, other = dist.new_group({ 0, 1 }), dist.new_group({ 0, 1 })
      for _, case in ipairs({ { other, other, 2 }, { own, own, 0 }, { other, true, 0 } }) do
        local log = {}
        local Average = averaging(case[1], case[2], log)
        local step = wrap(log, device, function(self, x)
          return self.c * (self.b * Average(self.a * x))
        end, { bucket_cap_mb = 0, process_group = own })
        for _ = 1, 3 do
          step(1 + 2 * rank)
          assert.same({ a = 2, b = 2, c = 2 }, models.grads(log.ddp.module))
        end
        assert.same({ case[3], case[3], case[3] }, { table.unpack(log) })
      end
    end, { timeout = 60 })
  end)

  it("does not wait for the backward of a gather in another group, unless that has a hook", function()
    job.on_ranks(2, function(rank, _, device)
      local other, log = dist.new_group({ 0, 1 }), {}
      local Probe = averaging(other, other, log)
      local step = wrap(log, device, function(self, x, group, hook)
        local gathered = dist.all_gather((self.a * x):reshape({ 1 }), { group = group })
        if hook then
          gathered:register_hook(hook)
        end
        return self.c * (self.b * Probe(gathered:sum()))
      end)
      step(1 + 2 * rank, other)
      assert.same({ a = 4, b = 4, c = 4 }, models.grads(log.ddp.module))
      step(1, nil)
      step(1, other, function() end)
      assert.same({ 2, 0, 0 }, { table.unpack(log) })
    end, { timeout = 60 })
  end)

  it("keeps one order on a GPU when the ranks have it ready on different sides of the node", function()
    job.on_ranks(2, function(rank, _, device)
      local other, log = dist.new_group({ 0, 1 }), {}
      local Average = averaging(other, other, log)
      local step = wrap(log, device, function(self, x, is_early)
        return self.c * (is_early and Average(self.b * (self.a * x)) or self.b * Average(self.a * x))
      end)
      for _, is_early in ipairs({ false, rank == 1, true }) do
        step(1 + 2 * rank, is_early)
        assert.same({ a = 2, b = 2, c = 2 }, models.grads(log.ddp.module))
      end
      assert.same({ 2, device == "cpu" and 2 - rank or 0, 1 }, { table.unpack(log) })
    end, { timeout = 60 })
  end)

  it("waits on a GPU for a node whose group lacks some of its ranks", function()
    job.on_ranks(3, function(rank, _, device)
      local pair, log = dist.new_group({ 0, 1 }), {}
      local Average = averaging(pair, pair, log)
      local step = wrap(log, device, function(self, x)
        return self.c * (self.b * (rank < 2 and Average(self.a * x) or self.a * x))
      end)
      step(1 + rank)
      assert.same({ a = 2, b = 2, c = 2 }, models.grads(log.ddp.module))
      assert.same({ rank < 2 and (device == "cpu" and 2 or 0) or nil }, { table.unpack(log) })
    end, { timeout = 60 })
  end)

  it("waits for every node under a communication hook, which may block", function()
    job.on_ranks(2, function(rank, _, device)
      local other, log = dist.new_group({ 0, 1 }), {}
      local Average = averaging(other, other, log)
      local step = wrap(log, device, function(self, x)
        return self.c * (rank == 1 and Average(self.b * (self.a * x)) or self.b * Average(self.a * x))
      end)
      log.ddp:register_comm_hook(function(bucket)
        return dist.all_reduce(bucket.buffer, { op = "avg" })
      end)
      step(1 + 2 * rank)
      assert.same({ a = 2, b = 2, c = 2 }, models.grads(log.ddp.module))
      assert.same({ 0 }, { table.unpack(log) })
    end, { timeout = 60 })
  end)

  it("overtakes in a captured step too", function()
    job.on_ranks(2, function(rank, _, device)
      local other, log = dist.new_group({ 0, 1 }), {}
      local Average = averaging(other, other, log)
      local step = wrap(log, device, function(self, x)
        return self.c * (self.b * Average(self.a * x))
      end)
      local captured = lk.capture(step)
      for i = 1, 6 do
        captured(lk.full({}, i + 2 * rank, { dtype = "float32", device = device }))
        assert.same({ a = i + 1, b = i + 1, c = i + 1 }, models.grads(log.ddp.module))
        assert.equal(2, log[#log])
      end
    end, { timeout = 60 })
  end)

  it("refuses a `communicates` that is neither a boolean nor a group", function()
    expect.raises(function()
      averaging(nil, { 0, 1 }, {})
    end, "communicates", "a boolean, or a group")
  end)
end)
