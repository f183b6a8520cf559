-- Embeddings, normalisation over the last dimensions, and attention.
local input = require("ops.harness.input")
local cases, case, program = require("ops.harness.family").new()
local bool, int64, float32, float64 = input.bool, input.int64, input.float32, input.float64

local INF = math.huge

for _, shape in ipairs({ {}, { 0 }, { 7 }, { 2, 3 } }) do
  case("embedding", int64(shape, 0, 3), float64 { 4, 2 })
end
for _, padding in ipairs({ 0, 2, -1, 3, -4 }) do
  case("embedding", int64.of { { 0, 2 }, { 2, 1 } }, float32 { 3, 2 }, padding) -- no true derivative
end
case("embedding", input.int32({ 5 }, 0, 1), float64 { 2, 1 })
case("embedding", int64({ 9 }, 0, 2), input.bfloat16 { 3, 2 })
case("embedding", int64.of { 3 }, float64 { 3, 2 })
case("embedding", int64.of { -1 }, float64 { 3, 2 })
case("embedding", float64.of { 1 }, float64 { 3, 2 })
case("embedding", int64.of { 1 }, float64 { 3 })
program("local F = lk.nn.functional; return F.linear(F.embedding(x, y, 1) * F.embedding(x, y), y)",
  "return F.linear(F.embedding(x, y, 1) * F.embedding(x, y), y)", int64({ 5 }, 0, 2), float32 { 3, 2 })
program("return require('ops.harness.modules')(y, 'Embedding', 3, 2, { padding_idx = -1 })(x):detach()",
  "return with_weights(y, 'Embedding', 3, 2, padding_idx=-1)(x).detach()", int64({ 5 }, 0, 2), float64 { 6 })

for _, shapes in ipairs({
  { { 3 }, { 3 } }, { { 2, 4 }, { 4 } }, { { 2, 2, 3 }, { 2, 3 } }, { { 3, 1 }, { 1 } }, { { 0, 2 }, { 2 } },
  { { 5, 261 }, { 261 } }, { { 300, 3 }, { 3 } }, { { 2, 3 }, { 2 } }, { { 3 }, { 1, 3 } },
}) do
  local x, last = shapes[1], shapes[2]
  case("layer_norm", float64(x), last, float64(last), float64(last))
  case("rms_norm", float64(x), last, float64(last), 0.01)
end
case("layer_norm", float64 { 2, 4 }, { 4 }, { eps = 0.1 })
case("layer_norm", float64 { 2, 4 }, { 4 }, { bias = float64 { 4 } })
case("layer_norm", float64 { 2, 4 }:constant(), { 4 }, float64 { 4 })
case("layer_norm", float64({ 2, 4 }, 1000, 1003), { 4 })
case("layer_norm", float64.of { { 1, 1 }, { INF, 1 }, { 1, 2 } }:constant(), { 2 })
case("layer_norm", float64 { 2, 4 }, { 4 }, float64 { 3 })
case("layer_norm", float64 { 2, 4 }, { 4 }, float32 { 4 })
case("layer_norm", input.bfloat16 { 2, 4 }, { 4 }, float32 { 4 }, float32 { 4 })
case("layer_norm", input.float16 { 2, 4 }, { 4 }, input.float16 { 4 })
case("rms_norm", float64 { 2, 4 }, { 4 })
for _, dtype in ipairs({ "bfloat16", "float32" }) do
  case("rms_norm", input[dtype].of { 1e-4, -3e-4 }:constant(), { 2 }) -- small enough to show the default eps
end
program("return require('ops.harness.modules')(y, 'LayerNorm', 3)(x)", "return with_weights(y, 'LayerNorm', 3)(x)",
  float64 { 2, 3 }, float64 { 6 })
program("return require('ops.harness.modules')(y, 'RMSNorm', { 2, 3 }, { eps = 0.1 })(x)",
  "return with_weights(y, 'RMSNorm', [2, 3], eps=0.1)(x)", float64 { 2, 3 }, float64 { 6 })

for _, norm in ipairs({ "layer_norm", "rms_norm" }) do
  local function with_residual(lua, python, ...)
    program(("local n, s = lk.nn.functional.%s(x, { 4 }, z, { eps = 0.1, residual = y }); return %s"):format(norm, lua),
      ("s = x + y; n = F.%s(s, [4], z, eps=0.1); return %s"):format(norm, python), ...)
  end
  for _, results in ipairs({ "n, s", "n", "s" }) do
    with_residual(results, results, float64 { 2, 4 }, float64 { 2, 4 }, float64 { 4 })
  end
  with_residual("n, s", "n, s", float64 { 2, 4 }, float64 { 2, 4 }:constant(), float64 { 4 })
  with_residual("n, s", "n, s", float64 { 2, 4 }:constant(), float64 { 2, 4 }:constant(), float64 { 4 })
  with_residual("n, s", "n, s", input.bfloat16 { 2, 4 }, float32 { 2, 4 }, float32 { 4 })
  with_residual("n, s", "n, s", input.bfloat16 { 2, 4 }, input.bfloat16 { 2, 4 }, input.bfloat16 { 4 })
  with_residual("n, s", "n, s", float64 { 0, 4 }, float64 { 0, 4 }, float64 { 4 })
  with_residual("n, s", "n, s", float64 { 2, 4 }, float64 { 3, 4 }, float64 { 4 })
  program(("return lk.nn.functional.%s(x, { 8 }, { dtype = 'bfloat16' })"):format(norm),
    ("return F.%s(x, [8]).bfloat16()"):format(norm), float32 { 2, 8 })
end

local SPLIT_AND_JOIN = "h = x.unflatten(-1, (3, 2, -1)).transpose(-4, -2).unbind(-3); "
  .. "return F.scaled_dot_product_attention(*h, %s).transpose(-3, -2).flatten(-2)"
for _, qkv in ipairs({ float64 { 2, 3, 12 }, input.bfloat16 { 3, 48 }, float64 { 3, 8 }, float64 { 6 } }) do
  case("self_attention", qkv, 2):in_python(SPLIT_AND_JOIN:format("None"))
end
program("return lk.nn.functional.self_attention(x, 2, { scale = 0.3, is_causal = true })",
  SPLIT_AND_JOIN:format("scale=0.3, is_causal=True"), float64 { 3, 6 })
for _, mask in ipairs({ bool { 2, 1, 1, 3 }, float64 { 3, 3 } }) do
  program("return lk.nn.functional.self_attention(x, 2, y)", SPLIT_AND_JOIN:format("y"), float64 { 2, 3, 12 }, mask)
end

local function attention(query, key, value, ...)
  return case("scaled_dot_product_attention", float64(query), float64(key), float64(value), ...)
end

for _, causal in ipairs({ false, true }) do
  local options = { is_causal = causal }
  attention({ 3, 2 }, { 3, 2 }, { 3, 2 }, options)
  attention({ 2, 2, 2, 3 }, { 2, 2, 4, 3 }, { 2, 2, 4, 1 }, options)
  attention({ 2, 4, 1 }, { 2, 2, 1 }, { 2, 2, 2 }, options)
  attention({ 2, 1, 1, 2 }, { 2, 3, 2 }, { 1, 3, 2 }, options)
  attention({ 2, 70, 3 }, { 2, 67, 3 }, { 2, 67, 2 }, options)
end
attention({ 2, 2 }, { 1, 2 }, { 2, 1, 3 })
attention({ 2, 2 }, { 3, 2 }, { 3, 2 }, { scale = -1.5 })
attention({ 2, 2 }, { 3, 2 }, { 3, 2 }, { dropout_p = 1 })
attention({ 1, 4, 2, 2 }, { 1, 2, 3, 2 }, { 1, 2, 3, 2 }, { enable_gqa = true, is_causal = true })
attention({ 1, 3, 2, 2 }, { 1, 2, 3, 2 }, { 1, 2, 3, 2 }, { enable_gqa = true })
attention({ 0, 2, 2 }, { 0, 3, 2 }, { 0, 3, 2 })
attention({ 2, 2 }, { 0, 2 }, { 0, 3 })
attention({ 2, 2 }, { 3, 3 }, { 3, 2 })
attention({ 2, 2 }, { 3, 2 }, { 2, 2 })
attention({ 2 }, { 3, 2 }, { 3, 2 })
for _, shape in ipairs({ { 3, 4 }, { 2, 1, 1, 4 }, { 2, 3, 1 }, { 2, 2, 3, 4 }, { 4, 3 } }) do
  for _, mask in ipairs({ bool(shape), float64(shape):constant(), float64(shape) }) do
    attention({ 2, 2, 3, 1 }, { 2, 2, 4, 1 }, { 2, 2, 4, 2 }, mask)
  end
end
attention({ 2, 2 }, { 2, 2 }, { 2, 2 }, bool.of { { 0, 0 }, { 0, 1 } })
attention({ 2, 2 }, { 2, 2 }, { 2, 2 }, float64.of { { -INF, 1 }, { -INF, -INF } }:constant())
attention({ 2, 2 }, { 2, 2 }, { 2, 2 }, float64.of { { -INF, -INF }, { 0.5, 1 } })
attention({ 2, 2 }, { 2, 2 }, { 2, 2 }, int64 { 2, 2 })
case("scaled_dot_product_attention", float64 { 2, 2 }:constant(), float64 { 3, 2 }, float64 { 3, 2 }:constant())
case("scaled_dot_product_attention", float64 { 2, 2 }, float64 { 3, 2 }:constant(), float64 { 3, 2 }:constant())
case("scaled_dot_product_attention", float64 { 2, 2 }, float32 { 3, 2 }, float64 { 3, 2 })
for _, dtype in ipairs({ "float16", "bfloat16" }) do
  case("scaled_dot_product_attention", input[dtype] { 2, 2 }, input[dtype] { 3, 2 }, input[dtype] { 3, 2 },
    float32 { 2, 3 }:constant())
end
program("local h = x:view({ 2, 3, 3, 2, 2 }):permute({ 3, 1, 4, 2, 5 }); "
  .. "return lk.nn.functional.scaled_dot_product_attention(h[1], h[2], h[3], { is_causal = true })",
  "return F.scaled_dot_product_attention(*x.view(2, 3, 3, 2, 2).permute(2, 0, 3, 1, 4), is_causal=True)",
  float64 { 2, 3, 12 }):dense_only()

return cases
