-- LSTM and GRU. x is the input, y holds the weights, and z the initial state.
local input = require("ops.harness.input")
local lk = require("lockstep")
local cases, _, program = require("ops.harness.family").new()
local float64 = input.float64

local PYTHON_WORDS = { ["true"] = "True", ["false"] = "False" }
local STATES = { LSTM = { "z[1], z[2]", "(z[0], z[1])" }, GRU = { "z[1]", "z[0]" } }

local function recurrent(name, options, x, z)
  local count, words = 0, {}
  for _, parameter in ipairs(lk.nn[name](3, 2, options):parameters()) do
    count = count + parameter:numel()
  end
  for key, value in lk.pairs(options) do
    words[#words + 1] = ("%s=%s"):format(key, value)
  end
  local text, state = table.concat(words, ", "), z and STATES[name] or { "nil", "None" }
  program(
    ("return require('ops.harness.modules')(y, '%s', 3, 2, { %s })(x, %s)"):format(name, text, state[1]),
    ("o, s = with_weights(y, '%s', 3, 2, %s)(x, %s); return o, *(s if type(s) is tuple else [s])")
    :format(name, text:gsub("%a+", PYTHON_WORDS), state[2]),
    x, float64({ count }, -1, 1), z)
end

for _, name in ipairs({ "LSTM", "GRU" }) do
  recurrent(name, {}, float64 { 3, 2, 3 })
  recurrent(name, {}, float64 { 1, 2, 3 }, float64 { 2, 1, 2, 2 })
  recurrent(name, { bias = false, batch_first = true }, float64 { 2, 3, 3 }, float64 { 2, 1, 2, 2 })
  recurrent(name, { bidirectional = true }, float64 { 3, 1, 3 })
  recurrent(name, { num_layers = 3 }, float64 { 3, 2, 3 }, float64 { 2, 3, 2, 2 })
  recurrent(name, { num_layers = 2, bidirectional = true, batch_first = true }, float64 { 3, 4, 3 },
    float64 { 2, 4, 3, 2 })
  recurrent(name, { num_layers = 2, dropout = 1 }, float64 { 3, 2, 3 })
  recurrent(name, { batch_first = true }, float64 { 4, 3 })
  recurrent(name, { num_layers = 2, bidirectional = true }, float64 { 4, 3 }, float64 { 2, 4, 2 })
  recurrent(name, {}, float64 { 2, 0, 3 })
  recurrent(name, {}, float64 { 0, 2, 3 })
  recurrent(name, {}, float64 { 2, 2, 4 })
  recurrent(name, {}, float64 { 2, 2, 3 }, float64 { 2, 1, 1, 2 })
  recurrent(name, {}, float64 { 2, 3 }, float64 { 2, 1, 1, 2 })
end

return cases
