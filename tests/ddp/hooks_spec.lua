local expect = require("support.expect")
local job = require("support.job")
local models = require("support.models")
local lk = require("lockstep")
local nn, dist = lk.nn, lk.dist

describe("a communication hook #device", function()
  it("is given each bucket's gradients end to end, and may finish later", function()
    job.on_ranks(2, function(rank, _, device)
      for _, async in ipairs({ false, true }) do
        local ddp, seen = nn.DDP(nn.Linear(2, 1, { device = device })), {}
        ddp:register_comm_hook(function(bucket)
          seen = { bucket.index, bucket.is_last, bucket.names, bucket.buffer:tolist() }
          return dist.all_reduce(bucket.buffer, { op = "max", group = bucket.group, async = async })
        end)
        ddp(lk.tensor({ { 2 + rank, 7 - rank } }, { device = device })):sum():backward()
        assert.same({ 1, true, { "bias", "weight" }, { 1, 2 + rank, 7 - rank } }, seen)
        expect.equal({ { 3, 7 } }, ddp.module.weight.grad)
        assert.equal(1, ddp:stats().reductions)
      end
    end)
  end)

  it("may give the average instead, as in PyTorch", function()
    job.on_ranks(2, function(rank, _, device)
      for _, hook in ipairs({
        function(bucket) return dist.all_reduce(bucket.buffer / 2) end,
        function(bucket) bucket.buffer = dist.all_reduce(bucket.buffer / 2) end,
        function(bucket) return dist.all_reduce(bucket.buffer:div_(2):to("bfloat16"), { async = true }) end,
      }) do
        local ddp = nn.DDP(models.scale(device))
        ddp:register_comm_hook(hook)
        ddp(1 + 2 * rank):backward()
        expect.equal(2, ddp.module.w.grad)
      end
    end)
  end)

  it("cannot hide a failure, whatever it does to the buffer", function()
    job.on_ranks(2, function(rank, _, device)
      local ddp = nn.DDP(models.linear({ "a", "b" }, device))
      ddp:register_comm_hook(function(bucket) bucket.buffer:fill_(5) end)
      expect.raises(function() ddp({ a = 1, b = rank == 0 and 1 or nil }):backward() end, "on rank 1", "to b")
      ddp({ a = 1, b = 1 }):backward()
      assert.same({ a = 5, b = 5 }, models.grads(ddp))
    end)
  end)

  it("compresses to 16 bits, without overflowing where the average does not", function()
    job.on_ranks(3, function(rank, _, device)
      for dtype, precision in pairs({ bfloat16 = 2 ^ -7, float16 = 2 ^ -10 }) do
        local ddp = nn.DDP(models.linear({ "a", "b" }, device))
        ddp:register_comm_hook(dtype)
        ddp({ a = 60000, b = 1.0001 + rank }):backward()
        expect.close({ 60000, 2.0001 }, { ddp.module.a.grad:item(), ddp.module.b.grad:item() }, precision)
        expect.equal(ddp.module.b.grad, ddp.module.b.grad:to(dtype):to("float32"))
        expect.raises(function()
          ddp({ a = 1, b = rank ~= 2 and 1 or nil }):backward()
          lk.synchronize()
        end, "on rank 2")
      end
    end)
  end)
end)

describe("a faulty communication hook", function()
  local function failure(hook)
    local ddp = nn.DDP(models.linear({ "a", "b" }), { bucket_cap_mb = 0 })
    ddp:register_comm_hook(function(bucket) return hook(bucket, ddp) end)
    local message = expect.raises(function() ddp({ a = 1, b = 2 }):backward() end)
    assert.same({}, models.grads(ddp))
    return message
  end

  it("fails the backward with its own error", function()
    expect.contains(failure(function() error("no thanks") end), "no thanks")
    expect.contains(failure(function(bucket)
      return { wait = function() error("bucket " .. bucket.index) end }
    end), "bucket 1")
  end)

  it("fails on every rank if it raises on one, and leaves them in step", function()
    job.on_ranks(3, function(rank)
      for _, async in ipairs({ false, true }) do
        local ddp = nn.DDP(models.linear({ "a", "b", "c" }), { bucket_cap_mb = 0, find_unused_parameters = async })
        local moment
        ddp:register_comm_hook(function(bucket)
          assert(rank ~= 1 or moment ~= bucket.index, "too early")
          local result = dist.all_reduce(bucket.buffer, { op = "avg", async = async })
          return assert(rank ~= 1 or moment ~= -bucket.index, "too late") and result
        end)
        for _, failing in ipairs({ 1, 0, 3, 0, -2, 0, -3, 0 }) do
          moment = failing
          ddp:zero_grad()
          local ok = pcall(function() ddp({ a = rank, b = 2 * rank, c = 3 }):backward() end)
          assert.same(failing == 0 and { true, { a = 1, b = 2, c = 3 } } or { false, {} }, { ok, models.grads(ddp) })
        end
      end
    end)
  end)

  it("is named if it returns something else", function()
    expect.contains(failure(function() return 3 end), "got the number 3")
  end)

  it("cannot re-enter the wrapper", function()
    expect.contains(failure(function(_, ddp) ddp:sync() end), "while the wrapper is reducing")
    expect.contains(failure(function(_, ddp) nn.DDP(ddp.module) end), "during its backward")
    expect.contains(failure(function(_, ddp) lk.enable_grad(ddp, { a = 1, b = 1 }):backward() end), "inside another")
  end)

  it("is refused if it is a second one, or no function", function()
    local ddp = nn.DDP(models.scale())
    expect.raises(function() ddp:register_comm_hook("int8") end, '"bfloat16" or "float16"')
    ddp:register_comm_hook("float16")
    expect.raises(function() ddp:register_comm_hook(print) end, "already has")
  end)
end)

describe("a graph", function()
  it("keeps its wrapper's hook alive", function()
    local model = models.scale()
    local y = (function()
      local ddp = nn.DDP(model)
      ddp:register_comm_hook(function(bucket) bucket.buffer:mul_(2) end)
      return ddp(3)
    end)()
    collectgarbage()
    collectgarbage()
    y:backward()
    expect.equal(6, model.w.grad)
  end)
end)
