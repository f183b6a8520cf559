-- The gradients of all_reduce, broadcast, reduce_scatter and all_to_all. Every rank also works out the answer alone,
-- with ordinary ops in place of the collective, as the gradient of the sum of all the ranks' losses.
local expect = require("support.expect")
local job = require("support.job")
local lk = require("lockstep")
local nn, dist = lk.nn, lk.dist

local function pattern(shape, seed)
  local positions = lk.ones(shape, { dtype = "float64" }):flatten():cumsum(1)
  return (positions * positions * 0.37 + seed):sin():reshape(shape):to(dist.device())
end

local function part(x, rank)
  return x:chunk(dist.world_size())[rank + 1]
end

local function with_second_row(x, row)
  return lk.cat({ x:narrow(1, 1, 1), row:unsqueeze(1), x:narrow(1, 3, 4) })
end

--- Each has a rank's call, and what that rank gets as a function of all the ranks' tensors, stacked.
local CALLS = {
  sum = { dist.all_reduce, function(all) return all:sum(1) end },
  avg = {
    function(x) return dist.all_reduce(x, { op = "avg", async = true }):wait() end,
    function(all) return all:mean(1) end,
  },
  view = {
    function(x)
      dist.all_reduce(x[2])
      return x
    end,
    function(all, rank) return with_second_row(all[rank + 1], all:sum(1)[2]) end,
  },
  earlier_view = {
    function(x)
      local column = x:select(2, 1)
      dist.all_reduce(x)
      return column
    end,
    function(all) return all:sum(1):select(2, 1) end,
  },
  broadcast = { function(x) return dist.broadcast(x:t(), { src = 1 }) end, function(all) return all[2]:t() end },
  reduce_scatter = { dist.reduce_scatter, function(all, rank) return part(all:sum(1), rank) end },
  reduce_scatter_avg = {
    function(x) return dist.reduce_scatter(x, { op = "avg", async = true }):wait() end,
    function(all, rank) return part(all:mean(1), rank) end,
  },
  all_to_all = {
    dist.all_to_all,
    function(all, rank) return part(all:transpose(1, 2), rank):transpose(1, 2):flatten(1, 2) end,
  },
  all_gather = {
    function(x) return dist.all_gather(x:narrow(1, 1, dist.rank())) end,
    function(all)
      local rows = all:unbind()
      for i, own in ipairs(rows) do
        rows[i] = own:narrow(1, 1, i - 1)
      end
      return lk.cat(rows)
    end,
  },
}

local function loss_of(y, rank)
  return (y * pattern(y.shape, rank)):sin():mean()
end

--- The sum of the ranks' losses, in one process.
local function total_loss(call, all)
  local total = 0
  for rank = 0, dist.world_size() - 1 do
    total = total + loss_of(call[2](all, rank), rank)
  end
  return total
end

local function each_call(check)
  for name, call in lk.pairs(CALLS) do
    local ok, message = pcall(check, call)
    assert(ok, ("%s: %s"):format(name, message))
  end
end

describe("the gradients of collectives #device", function()
  for ranks = 2, 3 do
    it(("are those of one process on %d ranks, to the second order"):format(ranks), function()
      job.on_ranks(ranks, function(rank)
        each_call(function(call)
          local all = pattern({ ranks, 6, 2 }, 1):requires_grad_()
          local x = all[rank + 1]:detach():requires_grad_()
          local expected = lk.autograd.grad(total_loss(call, all:cos()), all, { create_graph = true })[1]
          loss_of(call[1](x:cos()), rank):backward()
          expect.close(expected[rank + 1], x.grad, 1e-12)

          local slope = lk.autograd.grad(loss_of(call[1](x:cos()), rank), x, { create_graph = true })[1]
          expect.close(lk.autograd.grad(expected:square():sum(), all)[1][rank + 1],
            lk.autograd.grad(slope:square():sum(), x)[1], 1e-12)
        end)
      end)
    end)

    it(("need no factor under DDP on %d ranks, in a checkpointed function too"):format(ranks), function()
      local result = job.on_ranks(ranks, function(rank, _, device)
        local model = nn.Linear(3, 2):to(device, "float64")
        local ddp, all = nn.DDP(model), pattern({ ranks, 6, 3 }, 2)
        each_call(function(call)
          local expected = lk.autograd.grad(total_loss(call, model(all):cos()) / ranks, model.weight)[1]
          local function forward(x)
            return loss_of(call[1](ddp(x):cos()), rank)
          end
          for _, loss in ipairs({ forward(all[rank + 1]), lk.autograd.checkpoint(forward, all[rank + 1]) }) do
            model:zero_grad()
            loss:backward()
            expect.close(expected, model.weight.grad, 1e-12)
          end
        end)
      end)
      assert.equal("", result.output)
    end)
  end

  it("stay within a group", function()
    job.on_ranks(3, function(rank, _, device)
      local group = dist.new_group({ 0, 2 })
      if rank ~= 1 then
        local x = lk.ones({ 2 }, { device = device, requires_grad = true })
        local y = dist.all_reduce(x * 1, { group = group }) + 10 * dist.broadcast(x * 1, { src = 2, group = group });
        (y * (rank + 1)):sum():backward()
        expect.equal(rank == 0 and { 4, 4 } or { 44, 44 }, x.grad)
      end
    end)
  end)

  it("weigh a mean that is averaged before backward, and raise no alarm on a right loss", function()
    job.on_ranks(2, function(_, size, device)
      local model, all = nn.Linear(3, 1):to(device, "float64"), pattern({ 5, 3 }, 1)
      local ddp = nn.DDP(model)
      local function check(whole, loss)
        model:zero_grad()
        loss:backward()
        expect.close(lk.autograd.grad(whole, model.weight)[1], model.weight.grad, 1e-12)
      end
      for x in lk.data.Loader({ all }, { global_batch_size = 5 }):epoch() do
        check(model(all):square():mean(), dist.all_reduce(ddp(x):square():mean(), { op = "avg" }))
        check(model(all):square():mean(), dist.all_reduce(ddp(x):square():mean()) / size)
        check(model(all):square():mean(), dist.all_reduce(ddp(x):square():sum()) / 5)
        check(model(all):square():mean(), dist.all_reduce(ddp(x):square():mean() * #x) / 5)
        check(model(all):square():mean():sqrt(), (dist.all_reduce(ddp(x):square():mean() * #x) / 5):sqrt())
      end
    end)
  end)

  it("are replayed by a captured step", function()
    job.on_ranks(2, function(rank, size)
      each_call(function(call)
        local w = pattern({ 2 }, 1):requires_grad_()
        local weights = pattern(call[2](pattern({ size, 6, 2 }, 1), rank).shape, rank)
        local function slope(x)
          return lk.autograd.grad((call[1](x * w) * weights):sin():sum(), w)[1]
        end
        local captured = lk.capture(slope)
        for step = 1, 5 do
          local x = pattern({ 6, 2 }, rank + 2 * step)
          expect.close(slope(x), captured(x), 1e-12)
        end
      end)
    end)
  end)

  it("leave a parameter a parameter, and a loss that is only logged alone", function()
    job.on_ranks(2, function(rank, _, device)
      local w = lk.full({ 1 }, rank + 1, { device = device, requires_grad = true })
      assert.is_true(dist.broadcast(w).is_leaf and dist.all_reduce(w).is_leaf)
      local loss = (w * w):sum() * (rank + 1)
      expect.equal(12, dist.all_reduce(loss:clone()))
      loss:backward()
      expect.equal(12, dist.all_reduce(loss))
      expect.equal({ 4 * (rank + 1) }, w.grad)
    end)
  end)
end)

describe("a broadcast whose receiver is outside the graph", function()
  it("is reported with its line", function()
    local result = job.run(2, [[
      local lk = require("lockstep")
      local w = lk.ones({ 1 }, { requires_grad = true })
      local x = lk.dist.broadcast(lk.dist.rank() == 0 and w * 2 or lk.zeros({ 1 }));
      (x * w):sum():backward()
      lk.dist.barrier()
    ]])
    assert.equal(1, result.status)
    assert.matches("backward of broadcast %(call 1%) at %S+script.lua:3", result.stderr)
  end)
end)
