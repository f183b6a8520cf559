-- The plug-in as nvcc built it. None of this needs a GPU.
local expect = require("support.expect")
local gpu = require("backends.gpu")
local process = require("support.process")

local plugin = gpu.real_plugin()

local function run(source, env)
  local folder <close> = process.folder()
  return process.run({ process.lockstep, folder.write("script.lua", source) }, { env = env })
end

describe("the CUDA plug-in", function()
  it("is reported when it cannot be loaded", function()
    local result = run('require("lockstep").ones({ 1 }, { device = "cuda" })', { LOCKSTEP_CUDA_PLUGIN = "/no/such.so" })
    assert.equal(1, result.status)
    expect.contains(result.stderr, "script.lua:1", 'device "cuda" is not available', "did not load", "/no/such.so")
  end)

  if not plugin then
    pending("loads, and has every kernel (this build has no plug-in)")
    return
  end
  local hidden_gpus = { LOCKSTEP_CUDA_PLUGIN = plugin, CUDA_VISIBLE_DEVICES = "" }

  it("loads with no GPU, says why there is none, and leaves the CPU working", function()
    local result = run([[
      local lk = require("lockstep")
      print(lk.device_count("cuda"))
      print(lk.ones({ 3 }, { device = lk.dist.device() }):sum():item())
    ]], hidden_gpus)
    assert.equal(0, result.status, result.output)
    expect.contains(result.stdout, '0\tdevice "cuda" is not available: ', "\n3.0\n")
    assert.truthy(result.stdout:find("no NVIDIA driver was found") or result.stdout:find("the driver supports CUDA"))
  end)

  it("has every kernel that the CPU has but attention, which it fuses in bfloat16 only, and 16-bit products", function()
    local result = run([[
      local core = require("lockstep.core")
      core.device_count("cuda")
      local on_cpu, on_cuda = core.kernels("cpu"), core.kernels("cuda")
      assert(on_cpu["tanh.a float64"] and on_cuda["matmul bfloat16"] and on_cuda["matmul float16"])
      assert(on_cuda["attention bfloat16"] and on_cuda["attention_backward bfloat16"])
      for kernel in pairs(on_cpu) do
        if not on_cuda[kernel] and not kernel:find("^attention") then
          print("missing: " .. kernel)
        end
      end
    ]], hidden_gpus)
    assert.same({ 0, "" }, { result.status, result.output })
  end)
end)
