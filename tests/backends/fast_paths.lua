-- A script that uses each fast path of CUDA once, so that each checks itself. scripts/gpu-check.sh runs it too.
local lk = require("lockstep")
local F = lk.nn.functional

local function use_libraries(dtype)
  local x = lk.ones({ 1, 2, 8, 8 }, { device = "cuda", dtype = dtype })
  local volume = x:unsqueeze(3)
  x:matmul(x)
  F.conv2d(x, x)
  F.conv2d(x:to({ memory_format = "channels_last" }), x)
  F.conv3d(volume, volume)
  F.conv3d(volume:to({ memory_format = "channels_last_3d" }), volume)
end

for _, dtype in ipairs({ "float16", "bfloat16", "float32", "float64" }) do
  use_libraries(dtype)
end
lk.backends.fp32_precision = "tf32"
use_libraries("float32")
lk.backends.fp32_precision = "ieee"
for _, width in ipairs({ 64, 128 }) do
  local x = lk.ones({ 8, width }, { device = "cuda", dtype = "bfloat16" })
  F.scaled_dot_product_attention(x, x, x)
end
for _, dtype in ipairs({ "bfloat16", "float32" }) do
  local options = { device = "cuda", dtype = dtype, requires_grad = true }
  local x, bias = lk.ones({ 8, 8 }, options), lk.ones({ 8 }, options)
  local _ <close> = lk.autocast("bfloat16")
  F.gelu_mlp(x, x, bias, x, nil, { approximate = "tanh" }):sum():backward()
  F.gelu_mlp(x, x, nil, x, nil, { approximate = "tanh" })
end
lk.synchronize()
