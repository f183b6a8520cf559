-- Under create_graph, a fused attention is differentiated through composed ops.
local expect = require("support.expect")
local lk = require("lockstep")
local target = require("support.target")
local F = lk.nn.functional

--- A mask that needs a gradient keeps the call from the fused kernels, so it gives the independent answer.
local function penalty_gradient(attend, values, mask)
  lk.manual_seed(5)
  local x = values:detach():requires_grad_()
  local y = attend(x, mask)
  local after = lk.rand({ 1 })
  local slope = lk.autograd.grad(y:float():square():sum(), x, { create_graph = true })[1]
  return lk.autograd.grad(slope:float():square():sum(), x)[1]:float(), after
end

local FORMS = {
  scaled_dot_product_attention = function(x, mask)
    local q, k, v = table.unpack(x:unflatten(-1, { 3, 2, -1 }):permute(3, 1, 4, 2, 5):unbind(1))
    return F.scaled_dot_product_attention(q, k:narrow(2, 1, 1), v, mask, 0.25, true)
  end,
  self_attention = function(x, mask) return F.self_attention(x, 2, mask, 0.25, true) end,
}

describe("a gradient penalty through attention #device", function()
  for name, attend in lk.pairs(FORMS) do
    for dtype, tolerance in lk.pairs({ float32 = 1e-4, bfloat16 = 0.03 }) do
      it(("agrees with the composed %s in %s, with dropout and a blind query"):format(name, dtype), function()
        lk.manual_seed(1)
        local values = lk.randn({ 2, 5, 3 * 2 * 64 }):to(dtype, target.type)
        local mask = lk.randn({ 5, 5 }, { device = target.type })
        mask[3] = -math.huge
        local expected, expected_draw = penalty_gradient(attend, values, mask:clone():requires_grad_())
        local actual, draw = penalty_gradient(attend, values, mask)
        local difference = ((actual - expected):norm() / expected:norm()):item()
        assert(difference < tolerance, difference)
        expect.equal(expected_draw, draw)
      end)
    end
  end
end)
