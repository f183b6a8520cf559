-- schedule: timed
local expect = require("support.expect")
local job = require("support.job")
local lk = require("lockstep")
local process = require("support.process")
local dist = lk.dist

describe("a mismatched collective", function()
  it("fails on every rank, changes nothing, and leaves the ranks in step (C5)", function()
    job.on_ranks(2, function(rank)
      local function pick(first, second)
        return rank == 0 and first or second
      end
      local function mismatch(t, call, ...)
        local message = expect.raises(function() call(t) end, "collective mismatch", "rank 0: ", "rank 1: ", ...)
        assert.equal(3, select(2, message:gsub("failures_spec%.lua:%d+", "")))
        expect.equal(lk.ones_like(t), t)
        expect.equal(2, dist.all_reduce(lk.tensor(1)))
      end
      mismatch(lk.ones(pick({ 4 }, { 6 })), dist.all_reduce, "float32 [4]", "float32 [6]")
      mismatch(lk.ones(pick({ 2, 3 }, { 3, 2 })), dist.all_reduce, "[2, 3]", "[3, 2]")
      mismatch(lk.ones({ 4 }, { dtype = pick("float32", "int32") }), dist.all_reduce, "float32", "int32")
      mismatch(lk.ones({ 4 }), function(t) dist.all_reduce(t, { op = pick("sum", "max") }) end, "op = sum", "op = max")
      mismatch(lk.ones({ 4 }), function(t) dist.broadcast(t, { src = rank }) end, "src = 0", "src = 1")
      mismatch(lk.ones({ 4 }), pick(dist.all_reduce, dist.broadcast), "all_reduce(", "broadcast(")
      mismatch(lk.ones(pick({ 1, 2 }, { 5, 3 })), dist.all_gather, "[1, 2]", "[5, 3]")
      mismatch(lk.ones({ 1 }), function() dist.new_group({ rank }) end, "new_group of rank 0", "new_group of rank 1")
    end)
  end)

  it("folds the ranks that agree, and does not wait long for one that is late", function()
    local result = job.run(4, [[
      local lk = require("lockstep")
      lk.sleep(lk.dist.rank() == 3 and 100 or 0)
      lk.dist.all_reduce(lk.ones({ lk.dist.rank() == 2 and 5 or 4 }))
    ]], { timeout = 30 })
    assert.equal(1, result.status)
    expect.contains(result.stderr, "ranks 0-1: all_reduce(float32 [4], op = sum) at ", "script.lua:3",
      "rank 2: all_reduce(float32 [5]", "rank 3: has not arrived")
  end)

  it("may be a send and its recv", function()
    job.on_ranks(2, function(rank)
      local t = lk.zeros({ 4 })
      local receiving = rank == 1 and dist.recv(t, 0, { async = true })
      dist.barrier()
      expect.raises(function() return receiving and receiving:wait() or dist.send(lk.ones({ 3 }), 1) end,
        "send(float32 [3], dst = 1)", "recv(float32 [4], src = 0)")
      expect.equal({ 0, 0, 0, 0 }, t)
    end)
  end)

  it("fails the job even if nobody waits for it", function()
    local result = job.attempt(2, function(rank)
      dist.all_reduce(lk.ones({ 1 + rank }), { async = true })
    end)
    assert.equal(1, result.status)
    expect.contains(result.stderr, "never waited for", "collective mismatch")
  end)
end)

describe("a collective that waits in vain", function()
  it("names the rank that has finished", function()
    local result = job.attempt(3, function(rank)
      if rank ~= 1 then
        dist.barrier()
      end
    end)
    assert.equal(1, result.status)
    expect.contains(result.stderr, "rank 1 finished its script", ": barrier() at tests/comm/failures_spec.lua")
  end)

  it("may be a send that nobody receives", function()
    local result = job.attempt(2, function(rank)
      dist.send(lk.ones({ 1 }), 1 - rank)
    end, { timeout = 30 })
    assert.equal(1, result.status)
    expect.contains(result.stderr, "finished its script", "send(float32 [1], dst = ")
  end)

  it("ends at the timeout, naming the late rank", function()
    local result = job.attempt(2, function(rank)
      lk.sleep(rank * 100)
      dist.barrier()
    end, { flags = { "--timeout", "0.2" }, timeout = 30 })
    assert.equal(1, result.status)
    expect.contains(result.stderr, "timeout", "0.2 s", "rank 1: has not arrived")
  end)

  for afterwards, seconds in pairs({ finished = 0, ["gone on"] = 100 }) do
    it(("is not made to wait by ranks that caught their timeout and have %s #device"):format(afterwards), function()
      local folder <close> = process.folder()
      local path = folder.path .. "/store"
      local result = job.attempt(3, function(rank, _, device)
        local values = dist.all_reduce(lk.ones({ 4 }, { device = device }))
        local store = dist.FileStore(path)
        lk.synchronize()
        dist.barrier()
        local function reduce()
          dist.all_reduce(values):tolist()
        end
        if rank == 2 then
          store:wait({ "0", "1" })
          reduce()
        else
          dist.init({ timeout = 0.2 })
          expect.raises(reduce, "timeout: waited more than 0.2 s for rank 2:")
          store:set(tostring(rank), "gave up")
          lk.sleep(seconds)
        end
      end, { timeout = 30 })
      assert.equal(1, result.status)
      expect.contains(result.stderr, "rank 2 failed",
        "rank 0 could not do its part: timeout: waited more than 0.2 s for rank 2\n")
    end)
  end

  it("does not succeed on the late rank alone", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/store"
    job.on_ranks(2, function(rank)
      local store = dist.FileStore(path)
      dist.barrier()
      dist.init({ timeout = 0.2 })
      if rank == 1 then
        store:wait({ "gave up" })
        lk.sleep(0.2) -- for the news to cross hosts
      end
      expect.raises(dist.barrier, "timeout: waited more than 0.2 s for rank 1")
      store:set("gave up", "")
    end, { timeout = 30 })
  end)

  it("is not made to wait by ranks that caught their deadlock", function()
    local result = job.attempt(2, function(rank)
      local groups = { dist.group.WORLD, dist.new_group({ 0, 1 }) }
      local intact = dist.new_group({ 0, 1 })
      expect.raises(function() dist.all_reduce(lk.ones({ 4 }), { group = groups[rank + 1] }) end, "deadlock")
      dist.barrier({ group = intact })
      lk.sleep(rank == 0 and 100 or 0)
      dist.all_reduce(lk.ones({ 4 }))
    end, { timeout = 30 })
    assert.equal(1, result.status)
    expect.contains(result.stderr, "rank 0 could not do its part: deadlock: ")
  end)
end)

describe("a gather whose result does not fit", function()
  local function gather_without_room_on(starved)
    return ([[
      local lk = require("lockstep")
      local x = lk.ones({ 1000 })
      lk.dist.barrier()
      lk.set_memory_limit(lk.dist.rank() == %d and 5000 or nil)
      local _, problem = pcall(lk.dist.all_gather, x)
      lk.set_memory_limit()
    ]]):format(starved)
  end

  it("can be made again by a rank that is alone", function()
    local result = job.run(1, gather_without_room_on(0) .. "print(problem, lk.dist.all_gather(x):sum():item())")
    assert.equal(0, result.status, result.output)
    expect.contains(result.stdout, "out of memory", "\t1000.0\n")
  end)

  it("raises on the peers too, even if the rank catches its error and finishes", function()
    local result = job.run(3, gather_without_room_on(1) .. "print(problem)", { timeout = 30 })
    assert.equal(0, result.status, result.output)
    for rank = 0, 2, 2 do
      assert.matches("%[" .. rank .. "%] [^\n]*:5: all_gather: rank 1 could not do its part: [^\n]*out of memory",
        result.stdout)
    end
  end)

  it("is the job's first cause", function()
    local result = job.run(3, gather_without_room_on(1) .. "error(problem, 0)", { timeout = 30 })
    assert.equal(1, result.status)
    assert.matches("lockstep: rank 1 failed: [^\n]*:5: all_gather: cannot allocate", result.stderr)
  end)
end)

describe("a wrong call", function()
  it("is refused before anything is posted", function()
    job.on_ranks(2, function(rank)
      local t = lk.ones({ 3 })
      expect.raises(function() dist.all_reduce(3) end, "all_reduce", "expected a tensor", "the number 3")
      expect.raises(function() dist.all_gather() end, "all_gather", "expected a tensor")
      expect.raises(function() dist.all_reduce(t, { op = "mean" }) end, '"avg"', '"mean"')
      expect.raises(function() dist.all_reduce(t, { asinc = true }) end, "did you mean 'async'")
      expect.raises(function() dist.all_reduce(t:to("int64"), { op = "avg" }) end, "floating-point", "int64")
      expect.raises(function() dist.all_reduce(t:expand({ 2, 3 })) end, "expanded")
      expect.raises(function() dist.broadcast(t, { src = 2 }) end, "src 2 is not in the group", "ranks 0-1")
      expect.raises(function() dist.reduce_scatter(t) end, "[3]", "2 equal parts")
      expect.raises(function() dist.send(t, rank) end, "this rank itself")
      expect.raises(function() dist.new_group({ 0, 0 }) end, "listed twice")
      expect.raises(function() dist.init({ world_size = 3 }) end, "of 3", "of 2")
      assert.equal(0, dist.stats().collectives)
    end)
  end)

  it("with an object that cannot be sent fails on every rank", function()
    job.on_ranks(2, function(rank)
      local cycle = {}
      cycle[1] = cycle
      expect.raises(function() dist.all_gather_object({ rank == 1 and print }) end, "on rank 1, a function cannot be")
      expect.raises(function() dist.broadcast_object(cycle) end, "on rank 0", "cycle")
    end)
  end)

  it("cannot differentiate a maximum, but may reduce a loss to log it", function()
    job.on_ranks(2, function(rank)
      local w = lk.tensor(1 + rank, { requires_grad = true })
      local loss = dist.all_reduce(w * 3, { op = "max" })
      expect.equal(6, loss)
      expect.raises(function() loss:backward() end, "modified in place by all_reduce")
      loss = w * 3
      dist.all_reduce(loss:detach())
      loss:backward()
      expect.equal(3, w.grad)
    end)
  end)
end)

describe("a new result of a collective that has no dual", function()
  it("refuses a backward, rather than dropping its gradient", function()
    for _, name in ipairs({ "gather", "scatter", "reduce_scatter" }) do
      local w = lk.ones({ 1 }, { requires_grad = true })
      local result = dist[name](w, { op = name == "reduce_scatter" and "max" or nil })
      expect.raises(function() (result + w):backward() end, name .. " at tests/comm/", "has no gradient")
    end
  end)
end)
