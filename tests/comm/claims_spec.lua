-- Using a tensor before the wait of its async collective.
local expect = require("support.expect")
local job = require("support.job")
local lk = require("lockstep")

local dist, nn = lk.dist, lk.nn

describe("the tensor of an async collective #device", function()
  it("cannot be read or written until the wait, and the error names the call", function()
    job.on_ranks(2, function(rank, _, device)
      local t, other = lk.full({ 2, 3 }, 1 + rank, { device = device }), lk.zeros({ 2, 3 }, { device = device })
      local line = debug.getinfo(1, "l").currentline + 1
      local work = dist.all_reduce(t, { async = true })
      for _, use in ipairs({
        function() return t:sum() end,
        function() return t[{ 1, 1 }]:item() end,
        function() return t:tolist() end,
        function() return tostring(t) end,
        function() return other + t end,
        function() return t.T:reshape(6) end,
        function() return t:to("float64") end,
        function() return lk.cat({ other, t }) end,
        function() return t[lk.arange(1, { device = device })] end,
        function() return lk.tensor(t) end,
        function() other:copy_(t) end,
        function() t:zero_() end,
        function() t:detach():div_(2) end,
        function() t[2] = 0 end,
        function() nn.functional.silu(t, true) end,
        function() dist.send(t, 1 - rank) end,
        function() dist.all_gather(t.T) end,
      }) do
        expect.raises(use, ("async all_reduce at tests/comm/claims_spec.lua:%d"):format(line), ":wait()")
      end
      assert.same({ { 2, 3 }, 2, 6, 3, "float32" }, { t.shape, #t, t:numel(), t:size(2), t.dtype })
      local row, zeros = t:view(6):chunk(2)[2], lk.zeros_like(t)
      work:wait()
      expect.equal({ 3, 3, 3 }, row)
      expect.equal(zeros, other)
    end)
  end)

  it("can be read if the call only reads it, and its neighbours can be used", function()
    job.on_ranks(2, function(rank, _, device)
      local t = lk.full({ 4, 2 }, 1 + rank, { device = device })
      local gathering = dist.all_gather(t, { async = true })
      assert.equal(8 + 8 * rank, t:sum():item())
      expect.raises(function() t:mul_(2) end, "cannot be written yet", "all_gather", "reading it")
      expect.raises(function() dist.recv(t, 1 - rank) end, "cannot be written yet")
      assert.equal(24, gathering:wait():sum():item())

      local works = {}
      for row = 1, 2 do
        works[row] = dist.all_reduce(t[row]:mul_(row), { async = true })
      end
      works[3] = dist.all_reduce(t[{ { 3, 4 }, 1 }], { async = true })
      t[{ { 3, 4 }, 2 }]:fill_(7)
      expect.raises(function() return t[4]:sum() end, "cannot be read yet")
      works[4] = dist.all_reduce(t[1], { async = true }) -- one group's calls keep their order
      for _, work in ipairs(works) do
        work:wait()
      end
      expect.equal({ { 6, 6 }, { 6, 6 }, { 3, 7 }, { 3, 7 } }, t)
    end)
  end)

  it("stops a step or another backward, if it is a gradient", function()
    job.on_ranks(2, function(rank, _, device)
      local weight = nn.Parameter(lk.zeros({ 2 }, { device = device }))
      local opt = lk.optim.SGD({ weight }, { lr = 1 })
      local function backward()
        (weight * (1 + 2 * rank)):sum():backward()
      end
      backward()
      local work = dist.all_reduce(weight.grad, { op = "avg", async = true })
      expect.raises(function() opt:step() end, "cannot be read yet", "async all_reduce")
      expect.raises(backward, "cannot be written yet", "async all_reduce")
      work:wait()
      opt:step()
      expect.equal({ -2, -2 }, weight)

      work = dist.broadcast(weight:detach(), { async = true })
      expect.raises(function() opt:step() end, "cannot be written yet", "async broadcast")
      work:wait()
    end)
  end)

  it("stops backward if a hook leaves it in flight", function()
    job.on_ranks(2, function(_, _, device)
      local weight, work = lk.ones({ 2 }, { device = device, requires_grad = true }), nil
      weight:register_hook(function(grad) work = dist.all_reduce(grad, { async = true }) end)
      expect.raises(function() (weight * weight):sum():backward() end, "async all_reduce", ":wait()")
      work:wait()
    end)
  end)
end)

describe("a claim on a strided view", function()
  it("forbids exactly the views that share an element with it", function()
    math.randomseed(7)
    local function some_view(x)
      local index = {}
      for dim = 1, 3 do
        local first = math.random(x:size(dim))
        index[dim] = { first, math.random(first, x:size(dim)), math.random(3) }
      end
      return x[index]:transpose(math.random(3), math.random(3))
    end
    local refused = 0
    for _ = 1, 300 do
      local x = lk.zeros({ 3, 4, 5 })
      local claimed, used = some_view(x):fill_(1), some_view(x)
      local shares = used:any()
      local work = dist.all_reduce(claimed, { async = true })
      assert.equal(shares, not pcall(used.sum, used))
      refused = refused + (shares and 1 or 0)
      work:wait()
    end
    assert.is_true(refused > 20 and refused < 280)
  end)
end)
