local input = require("ops.harness.input")
local cases, case, program = require("ops.harness.family").new()
local float64, int64 = input.float64, input.int64

for _, name in ipairs({ "inner", "kron" }) do
  case(name, float64 { 3 }, float64 { 3 })
  case(name, float64 { 2, 3 }, float64 { 2, 1, 3 })
  case(name, float64 {}, float64 { 2 })
  case(name, int64 { 2, 2 }, int64 { 2 })
  case(name, float64 { 2 }, float64 { 3 })
  case(name, float64 { 0, 2 }, float64 { 2, 2 })
end
case("cross", float64 { 3 }, float64 { 3 })
case("cross", float64 { 2, 3, 3 }, float64 { 1, 3, 3 })
case("cross", int64 { 3, 3 }, int64 { 3, 3 }, -1)
case("cross", float64 { 2 }, float64 { 2 })

case("mv", float64 { 2, 3 }, float64 { 3 })
case("mv", float64 { 3 }, float64 { 3 })
for _, scales in ipairs({ { beta = 1 }, { beta = 0.5, alpha = -2 }, { beta = 0 } }) do
  case("addmv", float64 { 2 }, float64 { 2, 3 }, float64 { 3 }, scales)
  case("addr", float64 { 2, 3 }, float64 { 2 }, float64 { 3 }, scales)
  case("addbmm", float64 { 2, 2 }, float64 { 3, 2, 1 }, float64 { 3, 1, 2 }, scales)
end
case("addr", int64 { 1 }, int64 { 2 }, int64 { 2 }, { alpha = 2 })
case("addmv", float64 { 3 }, float64 { 2, 3 }, float64 { 3 })
case("addbmm", float64 { 2, 2 }, float64 { 1, 2, 1 }, float64 { 3, 1, 2 })

for _, shape in ipairs({ { 1, 1 }, { 3, 3 }, { 2, 4, 4 }, { 0, 0 }, { 2, 3 }, { 2 } }) do
  case("inverse", float64(shape))
end
case("inverse", float64.of { { 0, 1, 0 }, { 0, 0, 2 }, { 1e-3, 5, 0 } })
case("inverse", float64.of { { 1, 2 }, { 2, 4 } })

local function both(lua, python, ...)
  program("return lk." .. lua, "return torch." .. python, ...)
end

both("tensordot(x, y)", "tensordot(x, y)", float64 { 2, 3, 2 }, float64 { 3, 2, 2 })
both("tensordot(x, y, 0)", "tensordot(x, y, 0)", float64 { 2 }, float64 { 3 })
both("tensordot(x, y, 1)", "tensordot(x, y, 1)", float64 { 2 }, float64 { 3 })
both("tensordot(x, y, 1)", "tensordot(x, y, 1)", float64 { 2, 1 }, float64 { 3 })
both("tensordot(x, y, { dims = { { 2, 1 }, { 1, -1 } } })", "tensordot(x, y, dims=([1, 0], [0, -1]))",
  float64 { 2, 3, 2 }, float64 { 3, 1, 2 })

for lua, python in require("lockstep").pairs({ ["1"] = "1", ["-1"] = "-1", ["math.huge"] = "float('inf')",
  ["-math.huge"] = "-float('inf')", ["'fro'"] = "'fro'", ["3"] = "3" }) do
  both(("linalg.norm(x, %s)"):format(lua), ("linalg.norm(x, %s)"):format(python), float64 { 2, 3 })
  both(("linalg.norm(x, %s, 2, true)"):format(lua), ("linalg.norm(x, %s, 1, True)"):format(python), float64 { 2, 3 })
  both(("linalg.matrix_norm(x, %s, { 3, 1 })"):format(lua), ("linalg.matrix_norm(x, %s, (2, 0))"):format(python),
    float64 { 2, 2, 3 })
end
both("linalg.norm(x)", "linalg.norm(x)", float64 { 2, 2, 2 })
both("linalg.norm(x, 1)", "linalg.norm(x, 1)", float64 { 2, 2, 2 })
both("linalg.norm(x, { dim = -1 })", "linalg.norm(x, dim=-1)", float64 { 2, 3 })
both("linalg.vector_norm(x, { ord = 1, dim = { 1, 2 } })", "linalg.vector_norm(x, ord=1, dim=(0, 1))", float64 { 2, 3 })
both("linalg.cross(x, y)", "linalg.cross(x, y)", float64 { 3, 3 }, float64 { 3, 3 })
both("linalg.vecdot(x, y)", "linalg.vecdot(x, y)", float64 { 2, 3 }, float64 { 3 })
both("linalg.diagonal(x, { offset = 1 })", "linalg.diagonal(x, offset=1)", float64 { 2, 2, 3 })
for _, n in ipairs({ 0, 1, 6, -3 }) do
  both(("linalg.matrix_power(x, %d)"):format(n), ("linalg.matrix_power(x, %d)"):format(n), float64 { 2, 2 })
end

return cases
