-- einsum, the products of particular shapes, and distances.
local input = require("ops.harness.input")
local cases, case, program = require("ops.harness.family").new()
local int64, float64 = input.int64, input.float64

for _, example in ipairs({
  { "ij,jk->ik", { 2, 3 }, { 3, 2 } },
  { "ij, jk", { 2, 3 }, { 3, 1 } },
  { "bhqd,bkhd->bhqk", { 2, 2, 1, 3 }, { 2, 3, 2, 3 } },
  { "abc,cbd->da", { 2, 3, 2 }, { 2, 3, 2 } },
  { "i,j", { 2 }, { 3 } },
  { "i,i", { 3 }, { 3 } },
  { "ij,ij->ij", { 2, 1 }, { 1, 3 } },
  { "ij,jk->ik", { 2, 1 }, { 3, 2 } },
  { "ij,k->k", { 2, 3 }, { 2 } },
  { "bA", { 2, 3 } },
  { "ij->", { 2, 3 } },
  { "ii", { 3, 3 } },
  { "iji->ij", { 2, 3, 2 } },
  { "iii,i->i", { 2, 2, 2 }, { 2 } },
  { "...ij,...jk->...ik", { 2, 1, 2, 3 }, { 2, 3, 1 } },
  { "i...,...", { 2, 3 }, { 3 } },
  { "...i->i", { 2, 2, 3 } },
  { "a...b->b...a", { 2, 3 } },
  { ",i->i", {}, { 2 } },
  { "", {} },
  { "bn,anm,bm->ba", { 2, 3 }, { 2, 3, 2 }, { 2, 2 } },
  { "i,j,ij,k->k", { 2 }, { 3 }, { 2, 3 }, { 2 } },
  { "ij,jk", { 2, 0 }, { 0, 3 } },
  { "ij,jk", { 2, 3 }, { 2, 3 } },
  { "ii", { 2, 1 } },
  { "ij", { 2 } },
  { "i,j", { 2 } },
  { "i->j", { 2 } },
  { "i->ii", { 2 } },
  { "i1", { 2, 2 } },
  { "......", { 2 } },
}) do
  local operands = {}
  for i = 2, #example do
    operands[i - 1] = float64(example[i])
  end
  case("einsum", example[1], operands)
end
case("einsum", "ij,j", { int64 { 2, 3 }, int64 { 3 } })
case("einsum", "ij,j", { float64 { 2, 3 }, input.float32 { 3 } })
program("return lk.einsum('ij,kj', x, y)", "return torch.einsum('ij,kj', x, y)", float64 { 2, 3 }, float64 { 1, 3 })
program("return lk.einsum('ij->j', x)", "return torch.einsum('ij->j', x)", float64 { 2, 3 })

for op, shapes in require("lockstep").pairs({
  dot = { { 3 }, { 3 }, { 1, 3 } },
  mm = { { 2, 3 }, { 3, 2 }, { 3 } },
  bmm = { { 2, 1, 3 }, { 2, 3, 2 }, { 1, 3, 2 } },
  outer = { { 2 }, { 3 }, { 3, 1 } },
}) do
  case(op, float64(shapes[1]), float64(shapes[2]))
  case(op, int64(shapes[1]), int64(shapes[2]))
  case(op, float64(shapes[1]), float64(shapes[3]))
end

for _, shape in ipairs({ { 2, 2 }, { 2 }, { 2, 1 }, {}, { 3 } }) do
  case("addmm", float64(shape), float64 { 2, 3 }, float64 { 3, 2 })
  case("baddbmm", float64(shape), float64 { 2, 2, 3 }, float64 { 2, 3, 2 }, { beta = 0.5, alpha = -2 })
end
case("addmm", float64.of { { 0 / 0, math.huge } }, float64 { 1, 3 }, float64 { 3, 2 }, { beta = 0 })
case("addmm", int64 { 2, 2 }, int64 { 2, 3 }, int64 { 3, 2 }, { beta = 2, alpha = 3 })
case("addmm", float64 { 2 }, float64 { 2, 0 }, float64 { 0, 2 })
case("addmm", float64 { 2, 2, 2 }, float64 { 2, 3 }, float64 { 3, 2 })
case("baddbmm", float64 { 2, 1, 2 }, float64 { 2, 1, 3 }, float64 { 2, 3, 2 })
case("addcmul", int64 { 3 }, int64 { 3 }, int64 { 3 }, { value = 2 })

for _, p in ipairs({ 2, 1, 3, 0.5, math.huge }) do
  case("cdist", float64 { 2, 2, 3 }, float64 { 3, 3 }, p)
end
case("cdist", float64 { 2, 3 }:constant(), float64 { 3, 3 }:constant(), 0)
case("cdist", float64 { 26, 2 }, float64({ 2, 2 }, 3, 5))
case("cdist", float64 { 2, 1, 2, 3 }, float64 { 2, 2, 3 }, 2, "use_mm_for_euclid_dist")
for _, mode in ipairs({ "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist" }) do
  case("cdist", float64.of { { 1, 2 }, { 0, 3 } }, float64.of { { 1, 2 } }, 2, mode)
end
case("cdist", float64 { 2, 0 }, float64 { 3, 0 })
case("cdist", float64 { 2, 3 }, float64 { 2, 2 })
case("cdist", float64 { 2, 3 }, float64 { 2, 3 }, -1)

return cases
