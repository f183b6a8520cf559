-- Ops that stand for several of PyTorch's.
local input = require("ops.harness.input")
local cases, case = require("ops.harness.family").new()
local float64 = input.float64

for _, approximate in ipairs({ "none", "tanh" }) do
  for _, shape in ipairs({ { 3 }, { 2, 2, 3 }, { 0, 3 }, { 2, 4 } }) do
    case("gelu_mlp", float64(shape), float64 { 4, 3 }, float64 { 4 }, float64 { 2, 4 }, float64 { 2 },
      { approximate = approximate })
      :in_python(("return F.linear(F.gelu(F.linear(x, y, z), approximate=%q), *rest)"):format(approximate))
  end
end

return cases
