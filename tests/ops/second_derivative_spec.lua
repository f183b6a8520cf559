-- Under create_graph, every case is either refused by name or agrees with finite differences of its ordinary backward.
--
-- The results y are weighted by w and summed, which gives a gradient g(x, w). For a fixed direction u, the gradient of
-- u . g(x, w) is the slope of g along u for x, since a Hessian is symmetric, and the slope of y along u for w. One
-- central difference therefore checks every element. The third derivative is checked in the same way.
local compare = require("ops.harness.compare")
local fixtures = require("ops.harness.fixtures")
local lk = require("lockstep")
local observe = require("ops.harness.observe")
local smooth_cases = require("ops.harness.smooth")
local target = require("support.target")

local STEP, TOLERANCE = 1e-6, { relative = 1e-5, floor = 1 }
local ORDERS = target.type == "cpu" and 3 or 2 -- The third order runs no further kernels, and the simulator is slow.

--- The manual promises second derivatives for these nodes, and for every formula.
local PROMISED = {}
for name in ([[
  avg_pool2d batch_norm cat channel_affine channel_moments conv2d copy copy_ cross_entropy cumprod cumsum diagonal
  embedding expand gather layer_norm linear log_softmax matmul max_pool2d mean min nll_loss pad permute prod reshape
  rms_norm scaled_dot_product_attention self_attention scatter scatter_add slice softmax sum unfold var view
]]):gmatch("%S+") do
  PROMISED[name] = true
end

--- Fixed values that differ for each seed.
local function pattern(like, seed)
  local positions = lk.arange(1, like:numel() + 1, { dtype = "float64", device = like.device })
  return (positions * (1.3 + seed) + seed):sin():reshape(like.shape):to(like.dtype)
end

--- The gradients of the weighted sum of some tensors, with zeros for an input that they do not depend on.
local function gradients(tensors, weights, inputs, create_graph)
  local total, found = nil, {}
  for i, tensor in ipairs(tensors) do
    if tensor.requires_grad then
      total = (tensor * weights[i]):sum() + (total or 0)
    end
  end
  if total then
    found = lk.autograd.grad(total, inputs, { create_graph = create_graph, retain_graph = true, allow_unused = true })
  end
  for i, leaf in ipairs(inputs) do
    found[i] = found[i] or lk.zeros_like(leaf)
  end
  return found
end

local function patterns(tensors, seed)
  local made = {}
  for i, tensor in ipairs(tensors) do
    made[i] = pattern(tensor, seed + i)
  end
  return made
end

--- Calls the case with its inputs moved by `step` along u, and returns its differentiable results and inputs.
local function call(case, step)
  local tensors, inputs, results = observe.tensors(case), {}, {}
  for i, tensor in ipairs(tensors) do
    tensors[i] = tensor:to(target.type)
    if case.inputs[i].requires_grad then
      tensors[i] = (tensors[i] + pattern(tensors[i], #inputs + 1) * step):requires_grad_()
      inputs[#inputs + 1] = tensors[i]
    end
  end
  for _, result in ipairs(observe.call(case, tensors, { device = target.type })) do
    if type(result) ~= "boolean" and result.requires_grad then
      results[#results + 1] = result
    end
  end
  return results, inputs
end

--- Returns, for each order, the derivatives at `step`. The last order is found by an ordinary backward. The gradients
--- of the weights follow those of the inputs in the second order.
local function derivatives(case, step, orders)
  local results, inputs = call(case, step)
  local weights, leaves = patterns(results, 10), { table.unpack(inputs) }
  for _, weight in ipairs(weights) do
    leaves[#leaves + 1] = weight:requires_grad_()
  end
  local found = { [0] = results, gradients(results, weights, inputs, orders > 1) }
  for order = 2, orders do
    local previous = { table.unpack(found[order - 1], 1, #inputs) }
    found[order] = gradients(previous, patterns(inputs, 0), order == 2 and leaves or inputs, order < orders)
  end
  return found
end

local function assert_close(label, expected, actual, tolerance)
  compare.records({ observe.record(label, expected) }, { observe.record(label, actual) }, tolerance)
end

local function slope(above, below)
  return (above:detach() - below:detach()) / (2 * STEP)
end

local function assert_refused(message)
  local name = tostring(message):match("([%w_]+) has no second derivative, so create_graph cannot go through it;")
  assert(name and not PROMISED[name], message)
end

local function check(case)
  local ok, highest = pcall(derivatives, case, 0, ORDERS)
  if not ok then
    return assert_refused(highest)
  end
  local first, second = derivatives(case, 0, 1), ORDERS == 2 and highest or derivatives(case, 0, 2)
  local above, below = derivatives(case, STEP, ORDERS - 1), derivatives(case, -STEP, ORDERS - 1)
  for i, gradient in ipairs(first[1]) do
    assert_close("dx" .. i, gradient, second[1][i])
    assert_close("d2x" .. i, slope(above[1][i], below[1][i]), second[2][i], TOLERANCE)
    if ORDERS == 3 then
      assert_close("d2x" .. i .. " with create_graph", second[2][i], highest[2][i])
      assert_close("d3x" .. i, slope(above[2][i], below[2][i]), highest[3][i], TOLERANCE)
    end
  end
  for i in ipairs(first[0]) do
    assert_close("dw" .. i, slope(above[0][i], below[0][i]), second[2][#first[1] + i], TOLERANCE)
  end
end

describe("second derivatives agree with finite differences #device", function()
  for name, cases in lk.pairs(smooth_cases()) do
    it(name, function()
      if #cases > 0 then -- gradient_spec.lua reports an op that has none
        compare.each(cases, check)
      end
    end)
  end
end)

-- These include the other dtypes, and the values that sit on ties and poles.
describe("create_graph gives the gradients of an ordinary backward", function()
  for _, family in ipairs(require("ops.cases")) do
    local expected = fixtures.read(family.name)
    it(family.name, function()
      compare.each(family.cases, function(case)
        local records = expected[case.title]
        if #records == 0 or not records[#records].label:find("^dx") then
          return
        end
        local ok, got = pcall(observe.run, case, { device = target.type, create_graph = true })
        if not ok then
          return assert_refused(got)
        end
        compare.records(observe.run(case, { device = target.type }), got)
      end)
    end)
  end
end)
