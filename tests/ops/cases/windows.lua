-- Ops that move dimensions, take diagonals and windows, or shift and repeat.
local input = require("ops.harness.input")
local cases, case, program = require("ops.harness.family").new()
local int64, float64 = input.int64, input.float64

for _, move in ipairs({ { 1, 3 }, { -1, 1 }, { { 1, 2 }, { 3, 1 } }, { {}, {} }, { { 1, 1 }, { 2, 3 } }, { 4, 1 } }) do
  case("movedim", float64 { 2, 3, 1 }, move[1], move[2])
end
case("movedim", float64 { 2, 3 }, { 1 }, { 1, 2 })
case("movedim", float64 {}, 1, -1)

for _, sizes in ipairs({ { 2, 3 }, { -1, 1, 2 }, { 6 }, { 4, -1 }, { -1, -1 }, {} }) do
  case("unflatten", float64 { 6, 2 }, 1, sizes)
end
case("unflatten", float64 { 0, 4 }, -1, { -1, 2 })
case("ravel", float64 { 2, 3 })

for _, offset in ipairs({ 0, 1, -1, 3, -5 }) do
  case("diagonal", float64 { 2, 3 }, offset)
  case("diagonal", float64 { 3, 2, 3 }, offset, -1, 1)
end
case("diagonal", float64 { 2, 2 }, 0, 1, 1)
case("diagonal", float64 { 2 })
program("local h = x * 1; h:diagonal(1):mul_(y); return h", "h = x * 1; h.diagonal(1).mul_(y); return h",
  float64 { 3, 3 }, float64 { 2 })
program("local h = x * 1; local d = h:diagonal(); h:mul_(3); return d",
  "h = x * 1; d = h.diagonal(); h.mul_(3); return d",
  float64 { 2, 3 })
case("trace", float64 { 2, 3 })
case("trace", input.int32 { 3, 3 })
case("trace", float64 { 0, 0 })
case("trace", float64 { 2, 2, 2 })

for _, window in ipairs({ { 2, 2 }, { 2, 3 }, { 3, 1 }, { 3, 2 }, { 6, 1 }, { 7, 1 }, { 0, 2 }, { 8, 1 }, { 2, 0 } }) do
  case("unfold", float64 { 7, 2 }, 1, window[1], window[2])
end
case("unfold", float64 { 2, 5 }, -1, 2, 1)
case("unfold", float64 {}, 1, 1, 1)
case("unfold", float64 { 0, 3 }, 2, 2, 1)
program("local h = x * 1; h:unfold(1, 2, 3):mul_(y); return h", "h = x * 1; h.unfold(0, 2, 3).mul_(y); return h",
  float64 { 6 }, float64 { 2 })

case("meshgrid", { float64 { 2 }, float64 { 3 } })
case("meshgrid", { float64 { 2 }, float64 { 3 }, float64 {} }, { indexing = "xy" })
case("meshgrid", { int64 { 2 } }, { indexing = "xy" })
case("meshgrid", { int64 { 2 }, float64 { 2 } })
case("meshgrid", { float64 { 2, 2 } })
program("return lk.meshgrid(x, y, { indexing = 'ij' })", "return torch.meshgrid(x, y, indexing='ij')", float64 { 2 },
  float64 { 3 })

for _, parts in ipairs({ 1, 3, 7, 0, { 1, 3 }, { 3, 1, 9 }, { -2 }, int64.of(2), int64.of { 2, 4 } }) do
  case("tensor_split", float64 { 2, 5 }, parts, 2)
end

for _, shifts in ipairs({ 1, -1, 0, 13 }) do
  case("roll", float64 { 2, 3 }, shifts)
  case("roll", float64 { 2, 3 }, shifts, 2)
end
case("roll", float64 { 3, 3 }, { 1, -1, 1 }, { 1, 2, 1 })
case("roll", float64 { 0, 3 }, 1, 1)
case("roll", float64 {}, 1)
case("roll", float64 { 2, 3 }, { 1, 1 }, { 1 })

for _, n in ipairs({ 0, 1, 2, 4, -1 }) do
  case("diff", float64 { 2, 4 }, n)
end
case("diff", float64 { 3, 2 }, 2, 1, float64 { 1, 2 }, float64 { 2, 2 })
case("diff", int64 { 3 }, { prepend = int64.of { 0 } })
case("diff", input.bool { 5 })
case("diff", float64 {})

case("repeat_interleave", float64 { 3, 2 }, int64.of { 2, 0, 1 }, 1)
case("repeat_interleave", float64 { 2, 2 }, int64.of { 1, 2, 0, 3 }, { output_size = 6 })
case("repeat_interleave", float64 { 2, 2 }, int64.of { 2 }, -1)
case("repeat_interleave", float64 { 2 }, int64.of(2))
case("repeat_interleave", float64 { 0 }, int64 { 0 })
case("repeat_interleave", input.int32.of { 2, 0, 1 })
case("repeat_interleave", float64 { 2 }, int64.of { 1, 2 }, { output_size = 4 })
case("repeat_interleave", float64 { 2 }, int64.of { 3, -1 })
case("repeat_interleave", float64 { 2 }, int64.of { 1, 1, 1 })
case("narrow", float64 { 4 }, 1, int64.of(1), 2)

for _, op in ipairs({ "avg", "max" }) do
  for lua, python in require("lockstep").pairs({ ["{ 2, nil }"] = "(2, None)", ["{ nil, 2 }"] = "(None, 2)" }) do
    program(("return lk.nn.functional.adaptive_%s_pool2d(x, %s)"):format(op, lua),
      ("return F.adaptive_%s_pool2d(x, %s)"):format(op, python), float64 { 1, 3, 4 })
    local layer = op == "avg" and "AdaptiveAvgPool2d" or "AdaptiveMaxPool2d"
    program(("return lk.nn.%s(%s)(x)"):format(layer, lua), ("return torch.nn.%s(%s)(x)"):format(layer, python),
      float64 { 1, 3, 4 })
  end
end

return cases
