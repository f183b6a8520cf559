-- What gpu.lua measures. A new kind also needs a function in gpu_lockstep.lua and in gpu_pytorch.py.
local jobs = require("jobs")

---@class bench.GpuWorkload
---@field name string
---@field job string "KIND VARIANT SIZE...": a function on each side, and its arguments
---@field target? number PyTorch's time over Lockstep's or, with `bytes`, Lockstep's bandwidth over its copy's
---@field bytes? integer that a step reads and writes
---@field tokens? integer in a step
---@field on_request? boolean

local ELEMENT_BYTES = { float32 = 4, bfloat16 = 2 }

---@param small boolean
---@return bench.GpuWorkload[]
return function(small)
  local list = {}
  local function add(name, kind, variant, sizes, fields)
    fields.name, fields.job = name, ("%s %s %s"):format(kind, variant, table.concat(sizes, " "))
    list[#list + 1] = fields
  end

  for _, model in ipairs({ { "mlp", jobs.mlp }, { "deep", jobs.stack(32, 47, 64) } }) do
    local sizes = small and { 4, 8, 8, 10 } or model[2].sizes
    add(model[1], "perceptron", "eager", sizes, { target = 3 })
    add(model[1] .. "-captured", "perceptron", "captured", sizes, { target = 1 })
  end

  -- Batch, length, vocabulary, width, heads and blocks.
  local gpt2 = small and { 2, 8, 300, 16, 2, 1 } or { 16, 1024, 50257, 768, 12, 12 }
  local tokens = gpt2[1] * gpt2[2]
  add("gpt2", "gpt2", "eager", gpt2, { target = 1, tokens = tokens })
  add("gpt2-varying", "gpt2", "varying", gpt2, { target = 1 })
  add("gpt2-compiled", "gpt2", "compiled", gpt2, { target = 1, tokens = tokens, on_request = true })
  add("gpt2-script", "gpt2_script", "compiled", gpt2, { target = 1, tokens = tokens, on_request = true })

  -- Batch, side, width, and the blocks of each stage.
  add("resnet50", "resnet", "eager", small and { 2, 16, 2, 1, 1 } or { 64, 224, 64, 3, 4, 6, 3 }, { target = 1 })

  -- Far larger than the GPU's cache. The copy comes first, as the measure of the rest.
  local rows, columns = small and 4 or 1 << 17, small and 16 or 1024
  local function add_pass(name, kind, dtype, tensors, target)
    add(name, kind, dtype, { rows, columns },
      { bytes = tensors * rows * columns * ELEMENT_BYTES[dtype], target = target })
  end
  add_pass("copy", "copy", "float32", 2)
  for _, pass in ipairs({ { "add", 3 }, { "gelu", 2 }, { "layer_norm", 2 }, { "softmax", 2 } }) do
    for _, dtype in ipairs({ "float32", "bfloat16" }) do
      add_pass(pass[1] .. "-" .. dtype, pass[1], dtype, pass[2], 0.8)
    end
  end
  add_pass("adamw", "adamw", "float32", 7, 0.8) -- it reads the gradient, and rewrites the weights and two moments
  return list
end
