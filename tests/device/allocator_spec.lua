local gpu = require("backends.gpu")
local job = require("support.job")
local lk = require("lockstep")
local process = require("support.process")

local _, on_simulator = gpu.spec_makers(it, pending)
local nn, F = lk.nn, lk.nn.functional
local MIB = 1 << 20

local function bytes(count, device)
  return lk.empty({ count }, { dtype = "uint8", device = device })
end

--- Returns a function that trains a small language model for one step on sequences of a given length.
local function trainer(device, width, batch)
  local model = nn.Sequential(nn.Embedding(8 * width, width))
  for _ = 1, 3 do
    local up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
    model:append(nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down))
  end
  model:append(nn.Linear(width, 8 * width))
  model:to(device)
  local opt = lk.optim.AdamW(model:parameters())
  return function(length)
    local ids = lk.zeros({ batch * length }, { dtype = "int64", device = device })
    F.cross_entropy(model(ids), ids):backward()
    opt:step()
    opt:zero_grad()
  end
end

describe("the allocator", function()
  it("never gives two tensors the same bytes #device", function()
    job.on_ranks(1, function(_, _, device)
      math.randomseed(7)
      local held = {}
      for round = 1, 1500 do
        local place = math.random(40)
        local entry = held[place]
        if entry then
          local x = entry.tensor
          assert.same({ entry.mark, entry.mark }, { x[1]:item(), x[#x]:item() })
          x:free()
        end
        local x, mark = bytes(math.floor(2 ^ (math.random() * 19.5)), device), round % 255 + 1
        held[place] = { tensor = x:fill_(mark), mark = mark }
        if round % 100 == 0 then
          lk.empty_cache(device)
          assert.equal(0, lk.memory_stats(device).cached)
        end
      end
      for _, entry in pairs(held) do
        assert.is_true(entry.tensor:eq(entry.mark):all())
      end
    end)
  end)

  it("splits a free block, and merges the parts again #device", function()
    job.on_ranks(1, function(_, _, device)
      bytes(64 * MIB, device):free()
      local before, parts = lk.memory_stats(device), {}
      for index = 1, 20 do
        parts[index] = bytes(2 * MIB + 1000 * index, device)
      end
      for index = 1, 20 do
        parts[index * 7 % 20 + 1]:free()
      end
      bytes(64 * MIB, device):free()
      assert.same(before, lk.memory_stats(device))
      lk.empty_cache(device)
      assert.equal(0, lk.memory_stats(device).reserved)
    end)
  end)

  it("uses the smallest gap that fits", function()
    job.on_ranks(1, function()
      local gaps, fences = {}, {}
      for index, size in ipairs({ 30, 10, 20 }) do
        gaps[index], fences[index] = bytes(size * MIB), bytes(3 * MIB)
      end
      for _, gap in ipairs(gaps) do
        gap:free()
      end
      local allocations = lk.memory_stats().allocations
      local kept = { bytes(9 * MIB), bytes(19 * MIB), bytes(29 * MIB) }
      assert.same({ allocations, 3, 3 }, { lk.memory_stats().allocations, #kept, #fences })
    end)
  end)

  on_simulator("calls neither cudaMalloc nor cudaFree after warm-up, when lengths vary #device #simulator", function()
    if process.is_sanitized then
      return pending("a sanitizer's red zones change which blocks fit")
    end
    local folder <close> = process.folder()
    for _, width in ipairs({ 16, 64, 256, 1024 }) do
      local result = job.on_ranks(1, function(_, _, device)
        local step = trainer(device, width, 16)
        for _, length in ipairs({ 896, 1024, 960 }) do
          step(length)
        end
        io.stderr:write("part: warm\n")
        math.randomseed(width)
        for _ = 1, 300 do
          step(math.random(1024))
        end
        local stats = lk.memory_stats(device)
        assert.is_true(stats.reserved < 1.7 * stats.peak + 32 * MIB)
      end, { env = { LOCKSTEP_SIM_TRACE = "1", LOCKSTEP_SIM_COUNT = folder.path .. "/counts" } })
      local parts = gpu.traced_calls(result, 0)
      assert.is_true(parts.start.cudaMalloc > 0)
      assert.same({}, { cudaMalloc = parts.warm.cudaMalloc, cudaFree = parts.warm.cudaFree })
    end
  end)

  for name, work in pairs({
    ["lengths vary"] = function()
      local step = trainer("cpu", 32, 64)
      math.randomseed(1)
      for _ = 1, 10 do
        step(math.random(100, 700))
      end
    end,
    ["a tensor keeps growing"] = function()
      local cache = bytes(MIB):fill_(1)
      for size = 20, 260, 20 do
        local longer = bytes(size * MIB):fill_(1)
        cache:free()
        cache = longer
      end
    end,
    ["no gap is wide enough"] = function()
      local held = {}
      for index = 1, 800 do
        held[index] = bytes(MIB // 2):fill_(1)
      end
      for index = 1, 800, 2 do
        held[index]:free()
      end
      for index = 1, 800, 2 do
        held[index] = bytes(MIB // 2 + 4096):fill_(1)
      end
    end,
  }) do
    it("keeps resident memory within 1.2 times the peak and 50 MiB when " .. name, function()
      if process.is_sanitized then
        return pending("a sanitizer's own memory would be measured")
      end
      job.on_ranks(1, function()
        work()
        local status <close> = assert(io.open("/proc/self/status"))
        local resident, peak = status:read("a"):match("VmHWM:%s*(%d+)") / 1024, lk.memory_stats().peak / MIB
        assert(peak > 150 and resident < 1.2 * peak + 50, ("%.0f MiB for a peak of %.0f"):format(resident, peak))
      end)
    end)
  end

  it("works where the address space is limited", function()
    if process.is_sanitized then
      return pending("a sanitizer needs a large address space")
    end
    local folder <close> = process.folder()
    local script = folder.write("script.lua", [[
      local lk, held = require("lockstep"), {}
      local _, message = pcall(function()
        while true do held[#held + 1] = lk.empty({ 10 << 20 }) end
      end)
      assert(#held > 30 and message:find("out of memory on cpu"), message)
      held = nil
      print(lk.ones({ 20 << 20 }):max():item())]])
    local result = process.run({ "sh", "-c", 'ulimit -v 2000000 && exec "$0" "$1"', process.lockstep, script })
    assert.equal("1.0\n", result.output)
  end)
end)
