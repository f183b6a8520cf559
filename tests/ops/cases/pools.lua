-- Pooling other than the usual kinds in two dimensions, and the norms of single items.
local input = require("ops.harness.input")
local cases, case, program = require("ops.harness.family").new()
local float64 = input.float64

for _, name in ipairs({ "max_pool1d", "avg_pool1d" }) do
  case(name, float64 { 2, 2, 7 }, 2)
  case(name, float64 { 2, 8 }, { 3 }, 2, 1, { ceil_mode = true })
  case(name, float64 { 0, 2, 4 }, 2)
  case(name, float64 { 2, 2, 3 }, 4)
  case(name, float64 { 1, 2, 3, 4 }, 2)
end
case("max_pool1d", float64 { 1, 2, 9 }, 3, { dilation = 2, stride = 1, return_indices = true })
case("avg_pool1d", float64 { 2, 8 }, 3, 2, 1, true, false)
for _, name in ipairs({ "max_pool3d", "avg_pool3d" }) do
  case(name, float64 { 1, 2, 4, 2, 5 }, 2)
  case(name, float64 { 1, 4, 4, 5 }, { 3, 2, 3 }, { 2, 1, 2 }, { 1, 0, 1 }, { ceil_mode = true })
  case(name, float64 { 0, 1, 2, 2, 2 }, 2)
  case(name, float64 { 2, 2, 2 }, 1)
end
case("max_pool3d", float64({ 1, 4, 3, 4 }, -9, 9), 2, 1, 1, { 2, 1, 2 }, false, true)
case("max_pool3d", float64.of { { { { 1, 2 }, { 2, 0 } }, { { 2, 2 }, { 0, 1 } } } }, 2, { return_indices = true })
case("max_pool3d", input.int64 { 1, 2, 4, 3 }, 2)
case("avg_pool3d", float64 { 1, 4, 4, 4 }, 3, 2, 1, true, false)
case("avg_pool3d", float64 { 1, 4, 2, 4 }, 2, { divisor_override = 3 })
for _, kind in ipairs({ "avg", "max" }) do
  local options = kind == "max" and { return_indices = true } or nil
  case(("adaptive_%s_pool1d"):format(kind), float64 { 2, 2, 7 }, 3, options)
  case(("adaptive_%s_pool1d"):format(kind), float64 { 2, 3 }, { 5 })
  case(("adaptive_%s_pool3d"):format(kind), float64 { 1, 1, 5, 3, 4 }, { 3, 2, 5 }, options)
  case(("adaptive_%s_pool3d"):format(kind), float64 { 2, 2, 3, 2 }, 1)
end

for dims, shape in ipairs({ { 2, 2, 5 }, { 2, 4, 5 }, { 1, 1, 3, 4, 5 } }) do
  for _, power in ipairs({ 2, 1.5, math.huge, -math.huge }) do
    case(("lp_pool%dd"):format(dims), float64(shape, 0.1, 2), power, 2)
  end
  case(("lp_pool%dd"):format(dims), float64(shape), 2, 3, 2, true)
  program(("local F = lk.nn.functional; local m, at = F.max_pool%dd(x, 2, { return_indices = true }); "
      .. "return F.max_unpool%dd(m, at, 2, { output_size = { table.unpack(x.shape, x:dim() + 1 - %d) } })")
    :format(dims, dims, dims),
    ("return F.max_unpool%dd(*F.max_pool%dd(x, 2, return_indices=True), 2, output_size=x.shape[-%d:])")
    :format(dims, dims, dims), float64(shape))
end
case("lp_pool1d", float64.of { { 0, 0, 1, 2 } }, 2, 2)
case("max_unpool1d", float64 { 1, 2 }, input.int64.of { { 1, 2 } }, 2)
case("max_unpool1d", float64 { 1, 2 }, input.int64.of { { 1, 4 } }, 2)
case("max_unpool2d", float64 { 1, 1, 2 }, input.int64.of { { { 3, 0 } } }, { 2, 3 }, 2, { 0, 1 })
case("max_unpool3d", float64 { 1, 1, 1, 2 }, input.int64.of { { { { 9, 2 } } } }, 2)

for _, shape in ipairs({ { 2, 4 }, { 2, 4, 3 }, { 1, 4, 2, 3 }, { 0, 4, 2 } }) do
  case("group_norm", float64(shape), 2, float64 { 4 }, float64 { 4 }, 0.01)
end
case("group_norm", float64 { 2, 4, 3 }, 1)
case("group_norm", float64 { 2, 4, 3 }, 4, { bias = float64 { 4 } })
case("group_norm", input.bfloat16 { 2, 4, 3 }, 2, input.bfloat16 { 4 })
case("group_norm", float64 { 2, 4, 3 }, 3)
case("group_norm", float64 { 2, 4, 3 }, 2, float64 { 2 })
case("local_response_norm", float64 { 2, 5, 3 }, 3, 0.5)
case("local_response_norm", float64 { 1, 4, 2, 3 }, 2, 2, 0.5, 3)
case("local_response_norm", float64 { 2, 4 }, 2)
for _, shape in ipairs({ { 2, 2, 4 }, { 1, 2, 2, 3 }, { 2, 2, 1 }, { 2, 3, 2 } }) do
  program("return lk.nn.functional.instance_norm(x, { weight = y, bias = z, eps = 0.01 })",
    "return F.instance_norm(x, weight=y, bias=z, eps=0.01)", float64(shape), float64 { 2 }, float64 { 2 })
end

return cases
