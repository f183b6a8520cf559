local expect = require("support.expect")
local job = require("support.job")
local lk = require("lockstep")
local process = require("support.process")

local function resident_megabytes()
  local status <close> = assert(io.open("/proc/self/status"))
  return tonumber(status:read("a"):match("VmHWM:%s*(%d+)")) / 1024
end

describe("tensor memory", function()
  it("stays small with no call to collectgarbage (M1)", function()
    if process.is_sanitized then
      return pending("a sanitizer's own memory would be measured")
    end
    job.on_ranks(1, function()
      local start = resident_megabytes()
      for _ = 1, 10000 do
        lk.ones({ 20000 })
      end
      assert.is_true(resident_megabytes() - start < 16)
      for size = 1, 3000 do -- no two sizes alike, so that the cache cannot help
        lk.ones({ 500 * size })
      end
      assert.is_true(resident_megabytes() - start < 64)
    end)
  end)

  it("stays near what is reachable, even when garbage has grown old", function()
    job.on_ranks(1, function()
      local window = {}
      for i = 1, 3000 do
        window[i % 100 + 1] = lk.empty({ 1 << 18 })
      end
      assert.is_true(lk.memory_stats().peak < 1.15 * #window * 2 ^ 20)
    end)
  end)

  it("leaves Lua's own heap flat when the allocator starts every collection", function()
    job.on_ranks(1, function()
      local x, peaks = lk.ones({ 4096 }, { requires_grad = true }), { 0, 0 }
      for step = 0, 1999 do
        local y, half = x, step // 1000 + 1
        for _ = 1, 100 do
          y = y + 1
        end
        peaks[half] = math.max(peaks[half], collectgarbage("count"))
      end
      assert(peaks[2] < 1.2 * peaks[1], ("%.0f KiB, then %.0f"):format(peaks[1], peaks[2]))
    end)
  end)

  it("makes room under a limit, and survives true exhaustion (M2) #device", function()
    job.on_ranks(1, function(_, _, device)
      local options = { dtype = "uint8", device = device }
      lk.set_memory_limit(64 << 20, device)
      do
        local blocks = {}
        for i = 1, 48 do
          blocks[i] = lk.empty({ 1 << 20 }, options)
        end
        assert.equal(#blocks << 20, lk.memory_stats(device).live)
      end
      local large = lk.empty({ 48 << 20 }, options)
      expect.raises(function() lk.empty({ 32 << 20 }, options) end,
        "out of memory on " .. device, "requested 33554432 bytes", "50331648 bytes live", "0 bytes cached")
      large:free()
      assert.equal(32 << 20, #lk.empty({ 32 << 20 }, options))
    end)
  end)

  it("is returned at once by free, and reused", function()
    local x = lk.ones({ 1000 })
    local view, before = x[{ { 1, 2 } }], lk.memory_stats()
    x:free()
    expect.equal({ 1, 1 }, view)
    view:free()
    assert.is_true(lk.memory_stats().live <= before.live - 4000)
    lk.ones({ 1000 })
    assert.equal(before.allocations, lk.memory_stats().allocations)
  end)

  it("is flat over a long run of training", function()
    job.on_ranks(2, function()
      local ddp = lk.nn.DDP(lk.nn.Sequential(lk.nn.Linear(64, 64), lk.nn.ReLU(), lk.nn.Linear(64, 4)))
      local opt, marks = lk.optim.AdamW(ddp:parameters()), {}
      for round = 1, 2 do
        for _ = 1, 1500 do
          lk.dist.global_mean(ddp(lk.randn({ 32, 64 })):square():sum(), 32):backward()
          opt:step()
          opt:zero_grad()
        end
        collectgarbage()
        collectgarbage()
        marks[round] = { live = lk.memory_stats().live, lua = collectgarbage("count"), resident = resident_megabytes() }
      end
      assert.equal(marks[1].live, marks[2].live)
      assert.is_true(marks[2].lua - marks[1].lua < 50)
      assert.is_true(process.is_sanitized or marks[2].resident - marks[1].resident < 2)
    end)
  end)

  it("is safe from finalizers that free and use tensors in the middle of an op", function()
    job.on_ranks(1, function()
      local survived = 0
      for _ = 1, 300 do
        local x = lk.ones({ 300000 })
        setmetatable({}, { __gc = function()
          pcall(x.add_, x, 0)
          x:free()
        end })
        local ok, result = pcall(function() return lk.cat({ x, x }):sum():item() end)
        assert.is_true(ok and result == 600000 or result:find("freed") ~= nil)
        survived = survived + (ok and 1 or 0)
      end
      assert.is_true(survived > 0)
    end)
  end)
end)
