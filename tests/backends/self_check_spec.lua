-- The check that a fast path makes before its first use, with the simulator's stand-ins right and wrong.
local expect = require("support.expect")
local gpu = require("backends.gpu")
local job = require("support.job")
local lk = require("lockstep")
local process = require("support.process")
local F = lk.nn.functional

--- Uses each fast path three times on two devices, and compares it with the CPU.
local function use_fast_paths()
  local function attention(x)
    x = x:to("bfloat16")
    return F.scaled_dot_product_attention(x, x, x)
  end
  local function product(x)
    return x:matmul(x:transpose(3, 4))
  end
  local function convolution(x)
    return F.conv2d(x, x:narrow(4, 1, 2))
  end
  lk.manual_seed(1)
  local x, next_draw = lk.randn({ 1, 2, 5, 8 }), lk.rand({ 1 })
  lk.manual_seed(1)
  lk.randn(x.shape)
  for call, device in ipairs({ "cuda:0", "cuda:1", "cuda:0" }) do
    gpu.begin_part("call " .. call)
    for _, path in ipairs({ attention, product, convolution }) do
      expect.close(path(x), path(x:to(device)), 0.02)
    end
  end
  expect.equal(next_draw, lk.rand({ 1 }))
end

local function run(wrong)
  local env = { LOCKSTEP_SIM_TRACE = "1", LOCKSTEP_SIM_WRONG = wrong }
  local result, warnings = job.on_ranks(1, use_fast_paths, { env = env, timeout = 60 }), {}
  for warning in result.stderr:gmatch("warning: [^\n]*") do
    warnings[#warnings + 1] = warning
  end
  return warnings, gpu.traced_calls(result, 0)["call 3"]
end

describe("the first-use check #device #simulator", function()
  local _, on_simulator = gpu.spec_makers(it, pending)

  on_simulator("passes in silence, once, and draws none of the script's random numbers", function()
    local warnings, last = run(nil)
    assert.same({}, warnings)
    assert.same({ 1, 1 }, { last.cublasLtMatmul, last.cudnnConvolution })
  end)

  for wrong, case in pairs({
    mma = { name = "fused attention", products = 3, convolutions = 1 },
    blas = { name = "cuBLASLt's product in float32", convolutions = 1 },
    dnn = { name = "cuDNN's convolution in float32", products = 1 },
  }) do
    on_simulator(("warns once for each device of a wrong %s, and takes the plain path"):format(case.name), function()
      local warnings, last = run(wrong)
      assert.equal(2, #warnings)
      expect.contains(warnings[1], case.name, "failed its self-check on cuda:0")
      expect.contains(warnings[2], case.name, "failed its self-check on cuda:1")
      assert.same({ case.products, case.convolutions }, { last.cublasLtMatmul, last.cudnnConvolution })
    end)
  end

  on_simulator("is made for each dtype and each kernel of attention", function()
    for wrong, warnings in pairs({ mma = 2, blas = 4, epilogue = 4, dnn = 16 }) do
      local result = process.run({ process.lockstep, "tests/backends/fast_paths.lua" },
        { env = { LOCKSTEP_SIM_WRONG = wrong } })
      assert.same({ 0, warnings }, { result.status, select(2, result.stderr:gsub("failed its self%-check", "")) })
    end
  end)

  on_simulator("fails when the library declines the sample, and any later shape that is declined gets one warning",
    function()
      local function warnings(largest)
        local result = job.on_ranks(1, function()
          for rows = 30, 32 do
            local x = lk.randn({ rows, 1, 2, 2 })
            expect.close(x:flatten(2):matmul(x:flatten(2):t()),
              x:to("cuda"):flatten(2):matmul(x:to("cuda"):flatten(2):t()), 1e-5)
            expect.close(F.conv2d(x, x), F.conv2d(x:to("cuda"), x:to("cuda")), 1e-5)
          end
        end, { env = { LOCKSTEP_SIM_BLAS = largest, LOCKSTEP_SIM_DNN = largest } })
        assert.equal(2, select(2, result.stderr:gsub("warning: ", "")), result.stderr)
        return result.stderr
      end
      assert.equal(2,
        select(2, warnings("0"):gsub("failed its self%-check[^\n]*since the library declined the sample", "")))
      expect.contains(warnings("30"), "cuBLASLt declined a float32 product of [31, 4] and [4, 31] on cuda:0",
        "cuDNN declined the output of a float32 convolution of [31, 1, 2, 2] with [31, 1, 2, 2]")
    end)

  on_simulator("stays out of a graph, and leaves an earlier fault to the script's next wait", function()
    job.on_ranks(1, function()
      local x = lk.ones({ 2, 2 }, { device = "cuda" })
      x:index_select(1, lk.tensor({ 5 }, { dtype = "int64", device = "cuda" }))
      x:double():matmul(x:double())
      expect.raises(lk.synchronize, "an earlier indexing op")
      local step, count_runs
      step, count_runs = require("backends.capture").counted(function(input)
        return count_runs() == 1 and input * 2 or input:matmul(input) -- the first product comes while capturing
      end)
      for _ = 1, 5 do
        expect.equal(x * 2, step(x))
      end
      assert(count_runs() < 5, "it was never replayed")
    end)
  end)
end)
