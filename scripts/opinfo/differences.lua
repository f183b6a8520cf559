--- The results that differ from PyTorch's on purpose. Each `text` is a row of the table under "Results that differ" in
--- docs/pytorch.md, and a spec keeps the two lists equal. Each test accepts that one difference, and checks the rest.
--- A call that Lockstep refuses on purpose is not listed here: it counts as refused.
local lk = require("lockstep")

---@class lk.OpInfoDifference
---@field ops string OpInfo's names, separated by spaces
---@field text string
---@field explains fun(outcome: lk.OpInfoOutcome): boolean

---@param a lk.Tensor
---@param b lk.Tensor
---@return boolean
local function equal_values(a, b)
  return lk.equal(a:to("cpu", "float64"), b:to("float64"))
end

--- Whether the values are PyTorch's, and the indices name elements that equal those which PyTorch's name.
---@param outcome lk.OpInfoOutcome
---@return boolean
local function chooses_equal_elements(outcome)
  local x, last = outcome.arguments[1]:detach():cpu(), #outcome.expected
  local got, expected = outcome.results[last]:cpu(), outcome.expected[last]
  if not outcome.fault:find(("^result %d: element"):format(last)) or expected.dtype ~= "int64" then
    return false
  end
  for dim = 1, x:dim() do
    local function chosen(indices)
      return x:gather(dim, indices:dim() < x:dim() and indices:unsqueeze(dim) or indices)
    end
    local fits, same = pcall(function() return lk.equal(chosen(got), chosen(expected)) end)
    if fits and same then
      return true
    end
  end
  return false
end

---@type lk.OpInfoDifference[]
return {
  {
    ops = "sort argsort topk kthvalue median nanmedian mode",
    text = "Equal elements keep their order, which decides the indices. PyTorch leaves that open.",
    explains = chooses_equal_elements,
  },
  {
    ops = "msort",
    text = "That order also decides which of the equal elements gets which gradient.",
    explains = function(outcome)
      local sorted = outcome.expected[1]
      return outcome.fault:find("^gradient 1: element") ~= nil and sorted[{ { 2, -1 } }]:eq(sorted[{ { 1, -2 } }]):any()
    end,
  },
  {
    ops = "all any",
    text = "Without `dim` they give a Lua boolean. With it they give `bool`, even from `uint8`.",
    explains = function(outcome)
      local got, expected = outcome.results[1], outcome.expected[1]
      if type(got) == "boolean" then
        return expected:dim() == 0 and expected:to("bool"):item() == got
      end
      return got.dtype == "bool" and equal_values(got, expected)
    end,
  },
  {
    ops = "squeeze",
    text = "An empty table holds options, so `x:squeeze({})` is `x:squeeze()`.",
    explains = function(outcome)
      local dims, got = outcome.arguments[2], outcome.results[1]
      return type(dims) == "table" and not next(dims) and equal_values(got, outcome.expected[1]:squeeze())
    end,
  },
  {
    ops = "full",
    text = "An integer gives `float32`, as in `lk.tensor`.",
    explains = function(outcome)
      return outcome.results[1].dtype == "float32" and outcome.expected[1].dtype == "int64"
        and not (outcome.arguments[3] or {}).dtype and equal_values(outcome.results[1], outcome.expected[1])
    end,
  },
  {
    ops = "nn.functional.hardsigmoid nn.functional.interpolate",
    text = 'In `float64`, the slope of `hardsigmoid` and the weights of `"inter-area"` are not rounded to `float32`.',
    explains = function(outcome)
      local got, expected = outcome.fault:match("element %d+ is (%S+), not (%S+)$")
      local is_affected = outcome.arguments[1].dtype == "float64"
        and (outcome.arguments[2] or { mode = "inter-area" }).mode == "inter-area"
      return is_affected and got ~= nil and math.abs(got - expected) < 1e-6
        and lk.allclose(outcome.results[1]:cpu(), outcome.expected[1], { atol = 1e-6 })
    end,
  },
  {
    ops = "nn.functional.interpolate",
    text = "The weights for a `uint8` image are not fixed-point, so a pixel may differ by 1 for each dimension.",
    explains = function(outcome)
      return outcome.results[1].dtype == "uint8"
        and lk.allclose(outcome.results[1]:to("cpu", "float32"), outcome.expected[1]:to("float32"), { atol = 2 })
    end,
  },
  {
    ops = "nn.functional.margin_ranking_loss nn.functional.pairwise_distance nn.functional.triplet_margin_loss "
      .. "nn.functional.softmin",
    text = "`uint8` values become floating-point before they are subtracted, so they do not wrap around.",
    explains = function(outcome)
      local floats, got = {}, outcome.results[1]
      for i, argument in ipairs(outcome.arguments) do
        floats[i] = lk.is_tensor(argument) and argument:float() or argument
      end
      return outcome.arguments[1].dtype == "uint8" and got.dtype == outcome.expected[1].dtype
        and lk.allclose(got, outcome.callee(table.unpack(floats)):to(got.dtype))
    end,
  },
  {
    ops = "nn.functional.poisson_nll_loss",
    text = "With `full`, a target of 0 has a finite gradient. PyTorch's is NaN.",
    explains = function(outcome)
      return outcome.fault:find("^gradient 2: .*, not %-?nan$") ~= nil and outcome.arguments[2]:eq(0):any()
    end,
  },
}
