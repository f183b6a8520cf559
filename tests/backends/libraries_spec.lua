-- TF32, and what happens to the calls that cuBLASLt and cuDNN decline.
local expect = require("support.expect")
local gpu = require("backends.gpu")
local job = require("support.job")
local lk = require("lockstep")
local F = lk.nn.functional

local on_cuda, on_simulator = gpu.spec_makers(it, pending)

--- TF32 has no bit for the last term.
local FINE = 1 + 2 ^ -12

local function fine_product(x)
  return x:matmul(lk.eye(16, { device = x.device, dtype = x.dtype })):max()
end

local function fine_convolution(x)
  return F.conv2d(x:view({ 1, 16, 4, 4 }), lk.eye(16, { device = x.device }):view({ 16, 16, 1, 1 })):max()
end

describe("TF32 #device", function()
  after_each(function()
    lk.backends.fp32_precision = "ieee"
  end)

  it("is off at first, and its spellings agree", function()
    local matmul, cudnn = lk.backends.cuda.matmul, lk.backends.cudnn
    local function state()
      return { lk.get_float32_matmul_precision(), matmul.allow_tf32, matmul.fp32_precision, cudnn.allow_tf32 }
    end
    assert.same({ "highest", false, "ieee", false }, state())
    lk.set_float32_matmul_precision("medium")
    assert.same({ "medium", true, "tf32", false }, state())
    matmul.allow_tf32, cudnn.conv.fp32_precision = false, "tf32"
    assert.same({ "highest", false, "ieee", true }, state())
    matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark = true, false, true
    assert.same({ "high", true, "tf32", false }, state())
  end)

  it("refuses a misspelt switch or value", function()
    expect.raises(function()
      lk.backends.cuda.matmul.allow_tf = true
    end, "lk.backends.cuda.matmul", "no switch 'allow_tf'", "allow_tf32")
    expect.raises(function()
      lk.backends.cudnn.allow_tf32 = 0
    end, "allow_tf32 must be a boolean")
    expect.raises(function()
      lk.set_float32_matmul_precision("tf32")
    end, '"highest", "high", "medium"')
  end)

  it("changes nothing on the CPU", function()
    lk.backends.fp32_precision = "tf32"
    local x = lk.full({ 16, 16 }, FINE)
    assert.same({ FINE, FINE }, { fine_product(x):item(), fine_convolution(x):item() })
  end)

  on_cuda("keeps every bit of float32 unless it is allowed, and of float64 even then", function()
    local x = lk.full({ 16, 16 }, FINE, { device = "cuda" })
    assert.same({ FINE, FINE }, { fine_product(x):item(), fine_convolution(x):item() })
    lk.backends.fp32_precision = "tf32"
    assert.equal(FINE, fine_product(x:double()):item())
  end)

  -- A real library may keep the bits even where it is allowed to drop them.
  on_simulator("rounds the factors of each library that is allowed to #simulator", function()
    local x = lk.full({ 16, 16 }, FINE, { device = "cuda" })
    lk.set_float32_matmul_precision("high")
    assert.same({ 1, FINE }, { fine_product(x):item(), fine_convolution(x):item() })
    lk.backends.cuda.matmul.allow_tf32, lk.backends.cudnn.allow_tf32 = false, true
    assert.same({ FINE, 1 }, { fine_product(x):item(), fine_convolution(x):item() })
  end)

  on_simulator("is followed by a captured function, whether it changes outside or inside #simulator", function()
    local x, matmul = lk.full({ 16, 16 }, FINE, { device = "cuda" }), lk.backends.cuda.matmul
    for _, op in ipairs({ fine_product, fine_convolution }) do
      local step = lk.capture(op)
      for call = 0, 15 do
        local allowed = call // 4 % 2 == 1
        lk.backends.fp32_precision = allowed and "tf32" or "ieee"
        assert.equal(allowed and 1 or FINE, step(x):item())
      end
    end
    local step, count_runs = require("backends.capture").counted(function(input)
      local before = fine_product(input)
      lk.set_float32_matmul_precision("high")
      return before, fine_product(input)
    end)
    for _ = 1, 6 do
      matmul.allow_tf32 = false
      local before, after = step(x)
      assert.same({ FINE, 1, true }, { before:item(), after:item(), matmul.allow_tf32 })
    end
    assert(count_runs() < 6, "it was never replayed")
  end)
end)

--- Compares a linear layer, twice so that its gradients accumulate, and a batch of products with the CPU's. The numbers
--- are small and whole, so that every form is exact.
local function products_agree()
  lk.manual_seed(1)
  local inputs = {}
  for i, shape in ipairs({ { 2, 5, 7 }, { 3, 7 }, { 3 }, { 2, 5, 3 } }) do
    inputs[i] = (lk.randn(shape)):round()
  end
  local function observe(device)
    local leaves = {}
    for i, input in ipairs(inputs) do
      leaves[i] = input:to(device):to("bfloat16"):requires_grad_()
    end
    local y
    for _ = 1, 2 do
      y = F.linear(leaves[1], leaves[2], leaves[3])
      y:sum():backward()
    end
    return { y, leaves[1].grad, leaves[2].grad, leaves[1]:transpose(2, 3):matmul(leaves[4]) }
  end
  local expected = observe("cpu")
  for i, actual in ipairs(observe("cuda")) do
    expect.equal(expected[i], actual)
  end
  local counts = lk.fallback_stats().matmul
  print(("%d retried, %d plain"):format(counts.retried, counts.plain))
end

--- Compares a convolution's three passes with the CPU's.
local function convolutions_agree(format)
  return function()
    lk.manual_seed(1)
    local inputs = { lk.randn({ 2, 4, 4, 3 }):round(), lk.randn({ 6, 2, 2, 2 }):round(), lk.randn({ 6 }):round() }
    local function observe(device)
      local x = inputs[1]:to(device, "bfloat16", { memory_format = format }):requires_grad_()
      local weight = inputs[2]:to(device, "bfloat16"):requires_grad_()
      local y = F.conv2d(x, weight, inputs[3]:to(device, "bfloat16"), { groups = 2, padding = 1 })
      y:sum():backward()
      return { y, x.grad, weight.grad }
    end
    local expected = observe("cpu")
    for i, actual in ipairs(observe("cuda")) do
      expect.equal(expected[i], actual)
    end
    local counts = lk.fallback_stats().convolution
    print(("%d retried, %d plain"):format(counts.retried, counts.plain))
  end
end

describe("a declined convolution #device #simulator", function()
  for _, case in ipairs({
    { "nhwc", "contiguous_format" },
    { "nchw", "channels_last" },
    { "nchw", "contiguous_format", "on channels-last copies" },
    { "nhwc,late", "channels_last", "on row-major copies" },
    { "usual", "channels_last", "with another algorithm" },
    { "usual,nchw", "contiguous_format", "on channels-last copies" },
    { "16-bit,late", "contiguous_format", "in float32" },
    { "16-bit,usual", "channels_last", "in float32" },
  }) do
    local kinds, format, form = table.unpack(case)
    on_simulator(("is right in %s when cuDNN declines %s"):format(format, kinds), function()
      local result = job.on_ranks(1, convolutions_agree(format), { env = { LOCKSTEP_SIM_DECLINE = kinds } })
      expect.contains(result.stdout, form and "3 retried, 0 plain" or "0 retried, 0 plain")
      assert.equal(form and 1 or 0, select(2, result.stderr:gsub("warning: ", "")), result.stderr)
      expect.contains(result.stderr, form and "It took the call " .. form or "")
    end)
  end

  on_simulator("goes to the plain kernel, and is counted, when no form is taken", function()
    local env = { LOCKSTEP_SIM_DECLINE = "nchw,nhwc" }
    local result = job.on_ranks(1, convolutions_agree("channels_last"), { env = env })
    expect.contains(result.stdout, "0 retried, 3 plain")
    expect.contains(result.stderr, "cuDNN's channels-last convolution in bfloat16 failed its self-check")
  end)
end)

describe("a declined product #device #simulator", function()
  for kinds, case in pairs({
    nothing = { counts = "0 retried, 0 plain" },
    epilogue = { counts = "2 retried, 0 plain", form = "with the bias added separately" },
    ["epilogue,late"] = { counts = "2 retried, 0 plain", form = "with the bias added separately" },
    ["unaligned,late"] = { counts = "7 retried, 0 plain", form = "on aligned copies" },
    ["16-bit,unaligned"] = { counts = "7 retried, 0 plain", form = "in float32" },
  }) do
    on_simulator(("is right, counted and warned about once when cuBLASLt declines %s"):format(kinds), function()
      local result = job.on_ranks(1, products_agree, { env = { LOCKSTEP_SIM_DECLINE = kinds } })
      expect.contains(result.stdout, case.counts)
      assert.equal(case.form and 1 or 0, select(2, result.stderr:gsub("warning: ", "")), result.stderr)
      expect.contains(result.stderr, case.form and "It took the call " .. case.form or "")
    end)
  end

  on_simulator("is counted when a failed self-check sends it to the plain kernel", function()
    expect.contains(job.on_ranks(1, products_agree, { env = { LOCKSTEP_SIM_WRONG = "blas" } }).stdout,
      "0 retried, 7 plain")
  end)
end)
