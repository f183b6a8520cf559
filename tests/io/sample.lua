-- The tensors that scripts/fixtures/write_safetensors.py gives the reference library.
local lk = require("lockstep")

return function()
  local tensors = {
    scalar = lk.tensor(0.1, { dtype = "float64" }),
    empty = lk.zeros({ 2, 0, 3 }),
    extremes = lk.tensor({ math.mininteger, math.maxinteger }, { dtype = "int64" }),
    specials = lk.tensor({ -0.0, math.huge, -math.huge, 2.0 ^ -149 }),
    ['blocks.0/"naïve" \\ 名'] = lk.arange(0, 6):to("int32"):reshape({ 2, 3 }):t(),
  }
  for _, dtype in ipairs({ "float64", "float32", "float16", "bfloat16", "int64", "int32", "uint8", "bool" }) do
    tensors[dtype] = lk.tensor({ { 0, 1, 2 }, { 3, 100, 255 } }):to(dtype)
  end
  return tensors
end
