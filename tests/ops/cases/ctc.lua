local input = require("ops.harness.input")
local cases, _, program = require("ops.harness.family").new()
local float64, int64 = input.float64, input.int64

local function case(lua, python, ...)
  program(("return lk.nn.functional.ctc_loss(x:log_softmax(-1), y, %s)"):format(lua),
    ("return F.ctc_loss(x.log_softmax(-1), y, %s)"):format(python), ...)
end

for _, reduction in ipairs({ "mean", "sum", "none" }) do
  case(("{ 5, 4, 2 }, { 3, 2, 0 }, 0, '%s'"):format(reduction), ("(5, 4, 2), (3, 2, 0), 0, '%s'"):format(reduction),
    float64 { 5, 3, 3 }, int64.of { { 1, 1, 2 }, { 2, 1, -100 }, { 0, 0, 0 } })
end
case("z + 2, z, { blank = 2 }", "z + 2, z, blank=2", float64 { 4, 2, 3 }, int64.of { 0, 1, 1 }, int64.of { 1, 2 })
case("{ 3 }, { 2 }, { reduction = 'none' }", "(3,), (2,), reduction='none'", float64 { 3, 4 }, int64.of { 3, 1 })
case("{ 3 }, { 1 }", "(3,), (1,)", input.float32 { 3, 1, 2 }, int64.of { { 1 } })

-- Two equal labels need three frames.
case("{ 2, 2 }, { 2, 2 }, 0, 'none', true", "(2, 2), (2, 2), 0, 'none', True", float64 { 2, 2, 3 },
  int64.of { { 1, 1 }, { 1, 2 } })
case("{ 2, 2 }, { 2, 2 }, 0, 'none'", "(2, 2), (2, 2), 0, 'none'", float64 { 2, 2, 3 }:constant(),
  int64.of { { 1, 1 }, { 1, 2 } })

case("{ 4 }, { 1 }", "(4,), (1,)", float64 { 3, 1, 2 }, int64.of { { 1 } })
case("{ 3 }, { 2 }", "(3,), (2,)", float64 { 3, 1, 2 }, int64.of { { 1 } })
case("{ 3, 3 }, { 1 }", "(3, 3), (1,)", float64 { 3, 1, 2 }, int64.of { { 1 } })
case("{ 3, 3 }, { 1, 1 }", "(3, 3), (1, 1)", float64 { 3, 2, 2 }, int64.of { 1, 1, 1 })

program("return lk.nn.CTCLoss({ blank = 1, reduction = 'sum' })(x:log_softmax(3), y, z + 1, z)",
  "return torch.nn.CTCLoss(blank=1, reduction='sum')(x.log_softmax(2), y, z + 1, z)", float64 { 3, 1, 3 },
  int64.of { { 0, 2 } }, int64.of { 2 })

return cases
