local input = require("ops.harness.input")
local cases, case, program = require("ops.harness.family").new()
local float64, int64 = input.float64, input.int64

for _, shape in ipairs({ {}, { 2 }, { 2, 3 }, { 2, 1, 2 }, { 0 } }) do
  for name in ("atleast_1d atleast_2d atleast_3d"):gmatch("%S+") do
    case(name, float64(shape))
  end
  for name in ("hstack vstack dstack column_stack"):gmatch("%S+") do
    case(name, { float64(shape), float64(shape) })
  end
  for name in ("flipud fliplr diag_embed diagflat"):gmatch("%S+") do
    case(name, float64(shape))
  end
  case("block_diag", float64 { 1, 2 }, float64(shape))
end
case("atleast_2d", float64 {}, float64 { 2 })
case("column_stack", { float64 { 2 }, int64 { 2, 2 } })
case("vstack", { float64 { 2 }, float64 { 3 } })
case("broadcast_tensors", float64 { 2, 1 }, float64 { 3 }, float64 {})
case("broadcast_tensors", float64 { 2 }, float64 { 3 })
case("cartesian_prod", float64 { 2 }, float64 { 3 }, float64 { 1 })
case("cartesian_prod", int64 { 2 })
case("cartesian_prod", int64 { 2 }, int64 { 0 })
case("cartesian_prod", int64 { 2, 2 }, int64 { 2 })

for turns = -1, 4 do
  case("rot90", float64 { 2, 3 }, turns)
end
case("rot90", float64 { 2, 3, 2 }, 1, { 3, 2 })
case("rot90", float64 { 2, 3 }, 1, { 1, 1 })
case("rot90", float64 { 2 })

for _, shape in ipairs({ { 3 }, { 2, 1 }, { 1, 1 }, { 2, 3 }, { 2 } }) do
  case("sum_to_size", float64 { 2, 3 }, shape):in_python(("return x.sum_to_size(%s)"):format(table.concat(shape, ",")))
end
case("take", float64 { 2, 3 }, int64.of { { 5, 0 }, { -1, 2 } })
case("take", float64 { 2, 3 }, int64.of { 6 })

case("diag_embed", float64 { 2, 2 }, 1, 3, 1)
case("diag_embed", int64 { 2 }, -1)
case("diag_embed", float64 { 2 }, 0, 1, 1)
case("diagflat", float64 { 1, 2 }, -1)
case("select_scatter", float64 { 2, 3 }, float64 { 2 }, 2, -1)
case("select_scatter", float64 { 2, 3 }, float64 { 1 }, 2, 1)
case("diagonal_scatter", float64 { 3, 3 }, float64 { 2 }, 1)
case("diagonal_scatter", float64 { 2, 1, 2 }, float64 { 1, 2 }, 0, 1, 3)
for _, offset in ipairs({ 0, 1, -1, -5 }) do
  case("tril_indices", 3, 2, offset)
  case("triu_indices", 2, 3, offset)
end
case("tril_indices", 0, 2)
case("triu_indices", -1, 2)

for _, name in ipairs({ "hsplit", "vsplit", "dsplit" }) do
  case(name, float64 { 2, 4, 2 }, 2)
  case(name, float64 { 3, 3, 3 }, { 2 })
  case(name, float64 { 3, 3, 3 }, 2)
  case(name, float64 { 4 }, 2)
end

for _, base in ipairs({ 10, 2, 0.5 }) do
  case("logspace", -1, 2, 4, base, { dtype = "float64" })
end
case("logspace", 0, 1, 3)
case("logspace", 0, 3, 4, 2, { dtype = "int64" })
case("logspace", 0, 1, 0)

program("return lk.tensor(lk.broadcast_shapes({ 2, 1 }, { 3 }, x.shape), { device = x.device })",
  "return torch.tensor(torch.broadcast_shapes((2, 1), (3,), x.shape)).float()", int64 { 4, 1, 1 })

return cases
