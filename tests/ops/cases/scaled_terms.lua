-- The ops with which optimizers are written.
local input = require("ops.harness.input")
local cases, case = require("ops.harness.family").new()
local float32, float64 = input.float32, input.float64

for _, weight in ipairs({ 0, 0.1, 0.9, 1, -2 }) do
  case("lerp", float64 { 2, 3 }, float64 { 3 }, weight)
end
case("lerp", float64 { 3, 181 }, float64 { 3, 181 }, float64({ 3, 1 }, 0, 1))
case("lerp", float32.of { 1e30, 1 }, float32.of { 1, 1e30 }, float32.of { 1, 0 })
case("lerp", float64 { 2 }, float64 { 3 }, 0.5)

for _, op in ipairs({ "addcmul", "addcdiv" }) do
  case(op, float64 { 2, 3 }, float64 { 3 }, float64({ 2, 1 }, 0.5, 2))
  case(op, float32 { 2, 3 }, float32 { 2, 3 }, float32({ 2, 3 }, 0.5, 2), { value = -0.25 })
  case(op, float64 { 2 }, float64 { 2 }, float64({ 3 }, 0.5, 2))
end

return cases
