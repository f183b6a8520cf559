-- Several index tensors, the ellipsis, and the ops that read or write at given positions.
local input = require("ops.harness.input")
local cases, case, program = require("ops.harness.family").new()
local bool, int64, float64 = input.bool, input.int64, input.float64

--- Reads x[...], and writes a number and a tensor to it. The index may use y and z, and holds no position twice.
local function brackets(lua, python, x, y, z)
  program(("return x[%s]"):format(lua), ("return x[%s]"):format(python), x, y or false, z)
  for _, form in ipairs({ "h = x * 2; h[@] = 7; return h", "h = x * 2; h[@] = x[@] * x[@]; return h" }) do
    program("local " .. form:gsub("@", lua), (form:gsub("@", python)), x, y or false, z)
  end
end

brackets('{ "...", 1 }', "..., 0", float64 { 2, 2, 3 })
brackets('{ 2, "...", { 2, 3 } }', "1, ..., 1:3", float64 { 2, 2, 3 })
brackets('{ 1, "...", -1 }', "0, ..., -1", float64 { 2, 3 })
brackets('{ "..." }', "...", float64 {})
brackets('{ "...", 1, 1 }', "..., 0, 0", float64 { 2 })
brackets('{ "...", y }', "..., y", float64 { 2, 2, 3 }, int64.of { 2, 0 })
brackets('{ "...", y }', "..., y", float64 { 2, 2, 2 }, bool.of { { 1, 0 }, { 1, 1 } })
brackets('{ {}, "newaxis" }', ":, None", float64 { 2, 3 })
brackets('{ "newaxis", 2, "...", "newaxis" }', "None, 1, ..., None", float64 { 2, 3 })

local rows, columns = int64.of { 1, 0 }, int64.of { 2, -2 }
brackets("{ y, z }", "y, z", float64 { 2, 3 }, rows, columns)
brackets("{ y, z }", "y, z", float64 { 2, 3, 2 }, int64.of { { 1 }, { 0 } }, columns)
brackets("{ {}, y, z }", ":, y, z", float64 { 3, 2, 3 }, rows, columns)
brackets("{ y, {}, z }", "y, :, z", float64 { 2, 4, 3 }, rows, columns)
brackets("{ {}, y, {}, z }", ":, y, :, z", float64 { 3, 2, 1, 3 }, rows, columns)
brackets("{ {}, y, 1, z }", ":, y, 0, z", float64 { 3, 2, 2, 3 }, rows, columns)
brackets('{ {}, y, "newaxis", z }', ":, y, None, z", float64 { 3, 2, 3 }, rows, columns)
brackets('{ y, "...", z }', "y, ..., z", float64 { 2, 1, 4, 3 }, rows, columns)
brackets("{ y, {}, z }", "y, :, z", float64 { 2, 4, 3 }, int64.of(1), columns)
brackets("{ y, z }", "y, z", float64 { 2, 3 }, int64.of(1), int64.of(2))
brackets("{ y, z }", "y, z", float64 { 3, 3 }, bool.of { 1, 0, 1 }, columns)
brackets("{ y, z }", "y, z", float64 { 2, 2, 3 }, bool.of { { 1, 0 }, { 0, 1 } }, bool.of { 0, 1, 1 })
brackets("{ y, z }", "y, z", float64 { 3 }, bool.of(1), columns)
brackets("{ y, z }", "y, z", float64 { 2, 3 }, int64 { 0 }, int64 { 0 })
brackets("{ y, z }", "y, z", float64 { 2, 3 }, rows, int64.of { 0, 1, 2 })
brackets("{ y, z }", "y, z", float64 { 2, 3 }, int64.of { 0 }, int64.of { 3 }) -- in range once flattened
brackets("{ y, z }", "y, z", float64 { 2, 3 }, int64.of { 1 }, int64.of { -4 })
brackets("{ y, z }", "y, z", float64 { 2, 3 }, bool.of { 1, 0, 1 }, columns)
brackets("lk.where(y)", "torch.where(y)", float64 { 2, 2 }, bool.of { { 1, 0 }, { 1, 1 } })
program("return x[{ y, z }]", "return x[y, z]", float64 { 2, 3 }, int64.of { 1, 1, 0 }, int64.of { 2, 2, 0 })

case("index_put", float64 { 2, 3 }, { rows, columns }, float64 { 2 })
case("index_put", float64 { 2, 3 }, { rows }, float64 { 3 })
case("index_put", float64 { 3 }, { int64.of { 1, 1, -2, 0 } }, float64 { 4 }, true)
case("index_put", float64 { 2, 2 }, { bool.of { { 1, 0 }, { 1, 1 } } }, float64 {}, { accumulate = true })
case("index_put", int64 { 2, 3 }, { int64.of { 1, 1 }, int64.of { 2 } }, int64 { 2 }, true)
case("index_put", float64 { 2, 3 }, { rows, columns }, float64 { 3 })
case("index_put", float64 { 3 }, { rows, columns }, float64 { 2 })

case("index_add", float64 { 3, 2 }, 1, int64.of { 2, 0, 2 }, float64 { 3, 2 })
case("index_add", float64 { 2, 3 }, -1, int64.of { 1, 1 }, float64 { 2, 2 }, { alpha = -0.5 })
case("index_add", input.int32 { 3 }, 1, input.int32.of { 1, 1 }, input.int32 { 2 }, { alpha = 2 })
case("index_add", input.bfloat16 { 3 }, 1, rows, input.bfloat16 { 2 })
for _, op in ipairs({ "index_add", "index_copy" }) do
  case(op, float64 { 2, 3, 2 }, 2, rows, float64 { 2, 2, 2 })
  case(op, float64 {}, 1, int64.of { 0 }, float64 {})
  case(op, float64 { 2, 3 }, 1, int64 { 0 }, float64 { 0, 3 })
  case(op, float64 { 2, 3 }, 1, int64.of { 2 }, float64 { 1, 3 })
  case(op, float64 { 2, 3 }, 1, rows, float64 { 2, 2 })
  case(op, float64 { 2, 3 }, 1, rows, float64 { 3, 3 })
  case(op, float64 { 2 }, 1, rows, input.float32 { 2 })
end
case("index_fill", float64 { 2, 3 }, 2, columns, -1.5)
case("index_fill", float64 { 3, 2 }, 1, int64.of { 2, 2 }, float64 {})
case("index_fill", float64 {}, 1, int64.of(0), 2)
case("index_fill", bool { 3 }, 1, rows, true)
case("index_fill", float64 { 2 }, 1, int64.of { 2 }, 0)

case("take_along_dim", float64 { 2, 3 }, int64({ 2, 4 }, 0, 2), 2)
case("take_along_dim", float64 { 2, 3, 2 }, int64({ 1, 2, 1 }, -3, 2), -2)
case("take_along_dim", float64 { 1, 3 }, int64({ 2, 2 }, 0, 2), { dim = 2 })
case("take_along_dim", float64 { 2, 3 }, int64({ 2, 2 }, 0, 5))
case("take_along_dim", float64 { 2, 3 }, rows, 1)

local mask = bool.of { { 1, 0, 1 }, { 0, 1, 1 } }
case("masked_select", float64 { 2, 3 }, mask)
case("masked_select", float64 { 3 }, mask)
case("masked_select", float64 { 2, 2 }, bool.of { 0, 1 })
case("masked_select", float64 {}, bool.of(0))
case("masked_select", float64 { 2 }, mask)
case("masked_scatter", float64 { 2, 3 }, mask, float64 { 3, 2 })
case("masked_scatter", float64 { 2, 3 }, bool.of { { 0 }, { 1 } }, float64 { 3 })
case("masked_scatter", float64 { 3 }, mask, float64 { 4 })
case("masked_scatter", float64 { 2, 3 }, mask, float64 { 3 })
case("masked_scatter", int64 { 2 }, bool.of { 0, 0 }, int64 { 0 })

for _, x in ipairs({ mask, float64.of { 0, 0 / 0, -0.0, 2 }, int64({ 2, 2, 2 }, 0, 1), int64.of(3), int64.of(0),
  float64 { 0, 2 } }) do
  case("nonzero", x)
  case("nonzero", x, { as_tuple = true })
  case("where", x)
  case("count_nonzero", x)
  case("count_nonzero", x, -1)
end
case("count_nonzero", int64({ 2, 3, 2 }, 0, 1), { 1, 3 })

return cases
