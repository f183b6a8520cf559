local expect = require("support.expect")
local gpu = require("backends.gpu")
local job = require("support.job")
local lk = require("lockstep")

describe("a CUDA device #device", function()
  local on_cuda, on_simulator = gpu.spec_makers(it, pending)

  on_cuda("keeps each upload's bytes while the host runs ahead and reuses its buffer", function()
    job.on_ranks(1, function(_, _, device)
      local batch, uploads, expected = lk.zeros({ 1 }), {}, {}
      for i = 1, 100 do
        uploads[i], expected[i] = batch:fill_(i):to(device), i
      end
      expect.equal(expected, lk.cat(uploads, 1))
    end, { env = { LOCKSTEP_SIM_SCHEDULE = "lazy" } })
  end)

  on_cuda("moves a tensor larger than its ring of pinned slots, both ways", function()
    local values = lk.arange(0, 2200001)
    assert.is_true(lk.equal(values, values:cuda():cpu()))
  end)

  for _, schedule in ipairs({ "lazy", "eager", "random" }) do
    on_cuda(("lets no large upload overwrite what earlier kernels read (%s, if simulated)"):format(schedule), function()
      job.on_ranks(1, function(_, _, device)
        local batch, resident = lk.zeros({ 1 << 14 }), lk.zeros({ 1 << 14 }, { device = device })
        local ends, expected = {}, {}
        for i = 1, 20 do
          resident:copy_(batch:fill_(i))
          ends[i], expected[i] = resident[1] + resident[-1], 2 * i
        end
        expect.equal(expected, lk.stack(ends, 1))
      end, { env = { LOCKSTEP_SIM_SCHEDULE = schedule } })
    end)
  end

  on_simulator("sends a large upload while earlier kernels are still to run #simulator", function()
    local result = job.on_ranks(1, function(_, _, device)
      local x = lk.ones({ 2 }, { device = device }) + 1
      expect.equal(3, lk.ones({ 1 << 14 }):to(device)[-1] + x[1])
    end, gpu.TRACED)
    assert.equal(1, gpu.traced_calls(result, 0).start["upload ahead of a kernel"])
  end)

  on_simulator("orders a copy from another GPU after its source, and before the source's next write #simulator",
    function()
      job.on_ranks(1, function()
        local source = lk.ones({ 5 }, { device = "cuda:1" }) * 2
        local copy = source:to("cuda:2")
        source:fill_(0)
        expect.equal(0, source:sum())
        expect.equal(10, copy:sum())
      end, { env = { LOCKSTEP_SIM_SCHEDULE = "lazy", LOCKSTEP_SIM_DEVICES = "3" } })
    end)

  on_simulator("recovers when cudaMalloc fails #simulator", function()
    job.on_ranks(1, function(_, _, device)
      local function mebibytes(count)
        return lk.empty({ count << 20 }, { dtype = "uint8", device = device })
      end
      local held = mebibytes(40)
      -- Within the device's 116 MiB, but not beside the workspace, so only cudaMalloc can refuse it.
      expect.raises(function() mebibytes(40) end, "out of memory on cuda:0", "requested 41943040 bytes")
      expect.equal({ 2, 2 }, lk.ones({ 2 }, { device = device }) + 1)
      held:free()
      assert.equal(56 << 20, #mebibytes(56))
    end, { env = { LOCKSTEP_SIM_MEMORY_MB = "116" } })
  end)

  on_simulator("that is too full to open says so #simulator", function()
    local result = job.attempt(1, function() end, { env = { LOCKSTEP_SIM_MEMORY_MB = "8" } })
    assert.equal(1, result.status)
    expect.contains(result.stderr, "cudaMalloc failed on cuda:0 (rank 0): out of memory")
  end)

  on_simulator("names the op, the device and the rank when a kernel crashes #simulator", function()
    job.on_ranks(2, function(rank, _, device)
      local x = lk.ones({ 4 }, { device = device })
      local where = (" failed on cuda:%d (rank %d): an illegal memory access"):format(rank, rank)
      expect.raises(function() x:tolist() end, "device_spec.lua:", "tolist: queued work" .. where)
      expect.raises(function() x:exp() end, "exp: a kernel launch" .. where)
    end, { env = { LOCKSTEP_SIM_CRASH = "1", LOCKSTEP_SIM_DEVICES = "2" } })
  end)
end)
