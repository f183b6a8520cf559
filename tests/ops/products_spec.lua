-- The CPU's blocked float32 kernels, at sizes that cross every block's edge, against the plain float64 ones.
-- Entries are small whole numbers, so both must be exact.
local lk = require("lockstep")
local process = require("support.process")
local F = lk.nn.functional

local usual_threads = lk.get_num_threads()
after_each(function()
  lk.set_num_threads(usual_threads)
end)

local function pick(...)
  return (select(math.random(select("#", ...)), ...))
end

local function whole_numbers(shape)
  return lk.randint(-3, 4, shape):to("float32")
end

--- A matrix that may be transposed, and whose rows may have gaps between them.
local function matrix(rows, columns)
  local gap = pick(0, 0, 3)
  if pick(true, false) then
    return whole_numbers({ columns, rows + gap }):narrow(2, 1 + gap, rows):t()
  end
  return whole_numbers({ rows, columns + gap }):narrow(2, 1 + gap, columns)
end

--- The second backward adds to the gradients of the first.
local function check(label, fn, inputs)
  local outcomes, seed = {}, nil
  for _, dtype in ipairs({ "float32", "float64" }) do
    local leaves = {}
    for i, input in ipairs(inputs) do
      leaves[i] = input:to(dtype):detach():requires_grad_()
    end
    local result = fn(table.unpack(leaves))
    seed = seed or whole_numbers(result.shape)
    result:backward({ gradient = seed:to(dtype), retain_graph = true })
    result:backward({ gradient = seed:to(dtype) })
    outcomes[dtype] = { result }
    for i, leaf in ipairs(leaves) do
      outcomes[dtype][i + 1] = leaf.grad
    end
  end
  for i, expected in ipairs(outcomes.float64) do
    assert(lk.equal(expected, outcomes.float32[i]:to("float64")), ("%s: result %d differs"):format(label, i))
  end
end

describe("float32 on the CPU #blocked", function()
  before_each(function()
    lk.manual_seed(1)
  end)

  it("multiplies matrices of any size and layout", function()
    for _ = 1, 150 do
      local m, n, k = pick(math.random(20), 97, 103, 200), pick(math.random(130), 257, 530), pick(math.random(20), 259)
      lk.set_num_threads(pick(1, 1, 2, 6))
      check(("%d x %d x %d"):format(m, n, k), F.linear, { matrix(m, k), matrix(n, k), whole_numbers({ n }) })
    end
  end)

  it("convolves with any window", function()
    for _ = 1, 40 do
      local function pair(...)
        return { pick(...), pick(...) }
      end
      local taps = pair(1, 2, 3, 3, 5)
      local options = { stride = pair(1, 1, 1, 2), padding = pair(0, 1, 1, 2, 6), dilation = pair(1, 1, 2) }
      local inputs, outputs = pick(1, 3), pick(16, 19)
      local shape = { pick(1, 3), inputs, 16 * options.stride[1] + math.random(8), 16 * options.stride[2] + pick(0, 5) }
      lk.set_num_threads(pick(1, 2))
      check(require("lockstep.json").encode({ shape, taps, options }), function(x, weight, bias)
        return F.conv2d(x, weight, bias, options)
      end, { whole_numbers(shape), whole_numbers({ outputs, inputs, taps[1], taps[2] }), whole_numbers({ outputs }) })
    end
  end)

  it("convolves an image in several bands, and one that a window's taps may miss", function()
    local weight = whole_numbers({ 16, 40, 3, 3 })
    check("bands", function(x, w)
      return F.conv2d(x, w, nil, { padding = 1 })
    end, { whole_numbers({ 1, 40, 41, 15 }), weight })
    check("taps in the padding", function(x, w)
      return F.conv2d(x, w, nil, { padding = { 2, 4 }, dilation = { 2, 4 } })
    end, { whole_numbers({ 2, 2, 80, 2 }), weight:narrow(2, 1, 2) })
  end)
end)

describe("a matrix product", function()
  it("needs little stack, on any thread", function()
    local folder <close> = process.folder()
    local script = folder.write("script.lua", [[
      local lk = require "lockstep"
      lk.set_num_threads(2)
      local a = lk.ones({ 300, 300 })
      print(a:t():matmul(a):min():item())
    ]])
    local command = { "sh", "-c", 'ulimit -s 256 && exec "$0" "$1"', process.lockstep, script }
    assert.equal("300.0\n", process.run(command, { env = { OMP_STACKSIZE = "256K" } }).output)
  end)
end)

describe("on a lesser processor", function()
  for _, set in ipairs({ "AVX", "AVX2" }) do
    it("the same holds with " .. set, function()
      local words = { process.lockstep, "tests/run.lua", "tests/ops/products_spec.lua", "--tags", "blocked" }
      local result = process.run(words, { timeout = 120, env = { DNNL_MAX_CPU_ISA = set } })
      assert.equal(0, result.status, result.output)
      assert.matches("3 successes", result.stdout)
    end)
  end

  it("a product has the same bits with AVX2 as with AVX-512", function()
    if not process.processor_has("avx512bw") then
      return pending("this processor has no AVX-512, so no spec runs that kernel")
    end
    local folder <close> = process.folder()
    local script = folder.write("script.lua", [[
      local lk = require "lockstep"
      local a, b, bias = lk.rand({ 23, 300 }), lk.rand({ 117, 300 }), lk.rand({ 117 })
      lk.save(..., { linear = lk.nn.functional.linear(a, b, bias), transposed = b:t():matmul(b) })
    ]])
    local results = {}
    for _, set in ipairs({ "AVX2", "ALL" }) do
      local path = folder.path .. "/" .. set
      assert.equal(0, process.run({ process.lockstep, script, path }, { env = { DNNL_MAX_CPU_ISA = set } }).status)
      results[set] = process.read_file(path)
    end
    assert.is_true(results.AVX2 == results.ALL)
  end)
end)
