-- Batch normalisation: its two ops, the function and the layers.
local input = require("ops.harness.input")
local cases, case, program = require("ops.harness.family").new()
local float64 = input.float64

for _, shape in ipairs({ { 4, 3 }, { 1, 2 }, { 2, 3, 2 }, { 2, 1, 19 }, { 2, 2, 2, 3 }, { 3, 2, 1 }, { 5, 261 } }) do
  case("channel_moments", float64(shape))
  case("channel_affine", float64(shape), float64 { shape[2] }, float64 { shape[2] })
end
case("channel_moments", float64 { 3 })
case("channel_moments", input.int64 { 3, 2 })
case("channel_moments", input.bfloat16 { 5, 2 })
case("channel_affine", float64 { 0, 2 }, float64 { 2 }, float64 { 2 })
case("channel_affine", float64 { 2, 2 }, float64 { 3 }, float64 { 2 })
case("channel_affine", float64 { 2, 2 }, float64 { 2 }:constant(), float64 { 2 }:constant())

for _, shape in ipairs({ { 4, 2 }, { 1, 2, 3 }, { 2, 2, 3, 2 }, { 1, 2 }, { 3, 3 }, { 2 } }) do
  program("return lk.nn.functional.batch_norm(x, nil, nil, y, z, { training = true, eps = 0.01 })",
    "return F.batch_norm(x, None, None, y, z, training=True, eps=0.01)", float64(shape), float64 { 2 }, float64 { 2 })
  program("return lk.nn.functional.batch_norm(x, y, z)", "return F.batch_norm(x, y, z)",
    float64(shape), float64 { 2 }:constant(), float64({ 2 }, 0.5, 2):constant())
end

--- Two training batches, and then one in evaluation. y holds the weights.
local function trained(name, lua_options, python_options, x, y)
  local lua = "local m = require('ops.harness.modules')(y, '%s', 2, { %s }); local a, b = m(x), m(x * x); "
    .. "m.training = false; return a, b, m(x:detach()):detach(), m.running_mean, m.running_var, m.num_batches_tracked"
  local python = "m = with_weights(y, '%s', 2, %s); a, b = m(x), m(x * x); "
    .. "return a, b, m.eval()(x).detach(), *m.buffers()"
  program(lua:format(name, lua_options), python:format(name, python_options), x, y)
end

trained("BatchNorm1d", "", "", float64 { 5, 2 }, float64 { 4 })
trained("BatchNorm1d", "momentum = 0.3, eps = 0.1", "momentum=0.3, eps=0.1", float64 { 2, 2, 3 }, float64 { 4 })
trained("BatchNorm1d", "momentum = false", "momentum=None", float64 { 5, 2 }, float64 { 4 })
trained("BatchNorm1d", "affine = false", "affine=False", float64 { 5, 2 }, float64 { 0 }:constant())
trained("BatchNorm1d", "track_running_stats = false", "track_running_stats=False", float64 { 5, 2 }, float64 { 4 })
trained("BatchNorm1d", "", "", float64 { 0, 2 }, float64 { 4 })
trained("BatchNorm1d", "", "", float64 { 2, 2, 2, 2 }, float64 { 4 })
trained("BatchNorm2d", "", "", float64 { 2, 2, 3, 2 }, float64 { 4 })
trained("BatchNorm2d", "", "", float64 { 2, 2, 3 }, float64 { 4 })
for _, dtype in ipairs({ "float16", "bfloat16" }) do
  trained("BatchNorm2d", "", "", input[dtype] { 2, 2, 3, 2 }, input.float32 { 4 })
  trained("BatchNorm1d", "", "", input[dtype] { 7, 2 }, input[dtype] { 4 })
end

return cases
