-- The products that have an epilogue or a float32 result.
local expect = require("support.expect")
local gpu = require("backends.gpu")
local job = require("support.job")
local lk = require("lockstep")
local target = require("support.target")
local nn, F = lk.nn, lk.nn.functional

local _, on_simulator = gpu.spec_makers(it, pending)

--- Compares two backwards through gelu_mlp under autocast with the plain ops in float64, and prints the fallbacks.
--- It uses no upvalue but the library, so that a rank can run it.
local function agrees(device, rows, sizes, frozen, dtype)
  lk.manual_seed(rows)
  local shapes = { { 2, rows, sizes[1] }, { sizes[2], sizes[1] }, { sizes[2] }, { sizes[3], sizes[2] }, { sizes[3] } }
  local exact, leaves = {}, {}
  for i, shape in ipairs(shapes) do
    local values = (lk.randn(shape) / (#shape == 2 and math.sqrt(shape[2]) or 1)):to("bfloat16")
    if frozen[i] ~= "absent" then
      exact[i] = values:to("float64"):requires_grad_(not frozen[i])
      leaves[i] = values:to(dtype or "float32", device):requires_grad_(not frozen[i])
    end
  end
  local function close(expected, actual)
    local error = (actual:detach():to("float64", "cpu") - expected):abs():max() / expected:abs():max()
    assert(error:item() < 0.02, error:item())
  end
  for _ = 1, 2 do
    local grad = lk.randn({ 2, rows, sizes[3] }):to("bfloat16")
    local expected = F.linear(F.gelu(F.linear(exact[1], exact[2], exact[3]), { approximate = "tanh" }), exact[4],
      exact[5])
    local actual = lk.autocast("bfloat16", F.gelu_mlp, leaves[1], leaves[2], leaves[3], leaves[4], leaves[5],
      { approximate = "tanh" })
    close(expected, actual)
    expected:backward(grad:double())
    actual:backward(grad:to(device))
    for i, leaf in pairs(leaves) do
      if frozen[i] then
        assert(leaf.grad == nil)
      else
        close(exact[i].grad, leaf.grad)
      end
    end
  end
end

describe("gelu_mlp #device", function()
  local function new(...)
    return lk.randn({ ... }, { device = target.type, dtype = "float64", requires_grad = true })
  end

  it("is its three ops, for both forms of GELU", function()
    local x, w1, b1, w2, b2 = new(2, 3, 4), new(5, 4), new(5), new(2, 5), new(2)
    for _, options in ipairs({ {}, { approximate = "tanh" } }) do
      expect.equal(F.linear(F.gelu(F.linear(x, w1, b1), options), w2, b2), F.gelu_mlp(x, w1, b1, w2, b2, options))
    end
    expect.equal(F.linear(F.gelu(F.linear(x, w1)), w2), F.gelu_mlp(x, w1, nil, w2))
  end)

  it("agrees with float64 in bfloat16, whichever tensors are frozen or absent", function()
    for _, frozen in ipairs({ {}, { true }, { [2] = true, [5] = true }, { [3] = true, [4] = true },
      { true, true, true }, { [3] = "absent", [5] = "absent" } }) do
      agrees(target.type, 5, { 8, 24, 16 }, frozen)
    end
    agrees(target.type, 5, { 8, 24, 16 }, {}, "bfloat16")
  end)

  it("takes sizes that the fused products do not", function()
    for _, sizes in ipairs({ { 7, 16, 8 }, { 8, 12, 8 }, { 8, 16, 3 } }) do
      agrees(target.type, 3, sizes, {})
    end
    local x, weight = new(0, 8):to("bfloat16"), new(8, 8):to("bfloat16")
    assert.same({ 0, 8 }, F.gelu_mlp(x, weight, nil, weight, nil, { approximate = "tanh" }).shape)
  end)

  it("gives the same gradients through a checkpoint, for a tied weight and an expanded gradient", function()
    local x, weight = new(4, 8):detach():float():requires_grad_(), new(8, 8):detach():float():requires_grad_()
    local function loss_of(input)
      local _ <close> = lk.autocast("bfloat16")
      return F.gelu_mlp(input, weight, weight[1], weight, nil, { approximate = "tanh" }):mean()
    end
    local plain = lk.autograd.grad(
      F.linear(F.gelu(F.linear(x, weight, weight[1]), { approximate = "tanh" }), weight):mean(),
      weight)[1]
    local expected = lk.autograd.grad(loss_of(x), weight)[1]
    expect.close(plain, expected, 0.03)
    lk.autograd.checkpoint(loss_of, x):backward()
    expect.equal(expected, weight.grad)
  end)

  it("has the second derivatives of its three ops", function()
    lk.manual_seed(2)
    local inputs = {}
    for i, shape in ipairs({ { 4, 8 }, { 16, 8 }, { 16 }, { 8, 16 }, { 8 } }) do
      inputs[i] = (lk.randn(shape) / 2):to("bfloat16"):to("float32", target.type):requires_grad_()
    end
    local x, w1, b1, w2, b2 = table.unpack(inputs)
    local function penalty_gradients(y)
      local first = lk.autograd.grad(y:float():square():sum(), { x, w2 }, { create_graph = true })
      return lk.autograd.grad(first[1]:square():sum() + first[2]:square():sum(), inputs)
    end
    local options = { approximate = "tanh" }
    local expected = penalty_gradients(F.linear(F.gelu(F.linear(x, w1, b1), options), w2, b2))
    for i, actual in ipairs(penalty_gradients(lk.autocast("bfloat16", F.gelu_mlp, x, w1, b1, w2, b2, options))) do
      assert((actual - expected[i]):abs():max():item() < 0.03 * expected[i]:abs():max():item())
    end
  end)

  it("names what does not fit", function()
    local x, w1 = new(2, 4), new(5, 4)
    expect.raises(function() F.gelu_mlp(x, w1, nil, new(5, 2)) end, "gelu_mlp", "[out_features, 5]", "got [5, 2]")
    expect.raises(function() F.gelu_mlp(x, w1, new(4), new(2, 5)) end, "the bias has shape [4]")
    expect.raises(function() F.gelu_mlp(x, w1, nil, new(2, 5), nil, { approximate = "erf" }) end, '"none" or "tanh"')
  end)
end)

describe("Linear, GELU and Linear in a row #device", function()
  local function model()
    lk.manual_seed(1)
    return nn.Sequential(nn.Linear(8, 16), nn.GELU("tanh"), nn.Linear(16, 8), nn.Tanh()):to(target.type)
  end
  local function run(layers, x)
    return lk.autocast("bfloat16", layers, x or lk.ones({ 2, 8 }, { device = target.type }))
  end

  it("give what gelu_mlp gives", function()
    local m, x = model(), lk.randn({ 6, 8 }, { device = target.type })
    local _ <close> = lk.autocast("bfloat16")
    local expected = F.gelu_mlp(x, m[1].weight, m[1].bias, m[3].weight, m[3].bias, { approximate = "tanh" })
    expect.equal(expected:tanh(), m(x))
    expect.equal(expected, nn.utils.chain(x, m[1], m[2], m[3]))
  end)

  it("still run their hooks, and a forward that was replaced", function()
    for i = 1, 3 do
      local hooked, replaced, calls = model(), model(), 0
      hooked[i]:register_forward_hook(function() calls = calls + 1 end)
      local forward = replaced[i].forward
      replaced[i].forward = function(...)
        calls = calls + 1
        return forward(...)
      end
      expect.equal(run(hooked), run(replaced))
      assert.equal(2, calls)
    end
  end)

  it("name the layer that an input does not fit", function()
    expect.raises(function() run(model(), lk.ones({ 2, 7 }, { device = target.type })) end, "layer 0, Linear")
  end)
end)

describe("the gradients of a linear layer under autocast #device", function()
  --- Each gradient is the sum of 257 ones, which bfloat16 cannot hold. The odd size of the first parameter leaves
  --- the others' slots in the bucket unaligned.
  local function sums_of_ones()
    local device = lk.dist.device()
    local Model = nn.Module:extend("Model")
    function Model:init()
      self.before, self.layer, self.after = nn.Parameter(lk.ones({ 1 })), nn.Linear(8, 8), nn.Parameter(lk.ones({ 1 }))
    end

    function Model:forward(x)
      return self.layer(x):sum() + self.before + self.after
    end

    local plain, wrapped = Model():to(device), Model():to(device)
    for model, call in pairs({ [plain] = plain, [wrapped] = nn.DDP(wrapped) }) do
      for times = 1, 3 do
        local x = lk.ones({ 257, 8 }, { device = device })
        lk.autocast("bfloat16", function() (call(x) * 1):backward() end)
        local sum = times * (device == "cpu" and 256 or 257)
        expect.equal(lk.full({ 8, 8 }, sum + 0.0), model.layer.weight.grad:cpu())
        expect.equal(lk.full({ 8 }, sum + 0.0), model.layer.bias.grad:cpu())
      end
    end
  end

  it("are rounded to bfloat16 on the CPU, and not on a GPU, wherever they lie", function()
    job.on_ranks(1, sums_of_ones)
  end)
end)

describe("a fused product that cuBLASLt does not take #device #simulator", function()
  local function run(env)
    return job.on_ranks(1, function()
      agrees("cuda", 40, { 72, 80, 72 }, {})
      local counts = lk.fallback_stats().matmul
      print(("%d retried, %d plain"):format(counts.retried, counts.plain))
    end, { env = env })
  end

  on_simulator("does not occur by default", function()
    local result = run({})
    assert.same({ "0 retried, 0 plain\n", "" }, { result.stdout, result.stderr })
  end)

  for _, kinds in ipairs({ "large-fused", "large-fused,late" }) do
    on_simulator("is right, counted and warned about once, when it declines " .. kinds, function()
      local result = run({ LOCKSTEP_SIM_DECLINE = kinds })
      expect.contains(result.stdout, "12 retried, 0 plain")
      expect.contains(result.stderr, "declined a fused bfloat16 product", "It took the call as separate kernels")
      assert.equal(1, select(2, result.stderr:gsub("warning: ", "")), result.stderr)
    end)
  end

  on_simulator("fails its self-check if the sample is declined", function()
    expect.contains(run({ LOCKSTEP_SIM_DECLINE = "epilogue" }).stderr,
      "product with GELU's gradient failed its self-check", "since the library declined the sample")
  end)

  on_simulator("fails its self-check if it is wrong, and the other forms stay in use", function()
    local result = run({ LOCKSTEP_SIM_WRONG = "epilogue" })
    expect.contains(result.stderr, "with a bias and GELU failed", "with a float32 result and a bias's gradient failed")
    assert.equal(2, select(2, result.stderr:gsub("warning: ", "")), result.stderr)
    expect.contains(result.stdout, "6 retried, 0 plain")
  end)
end)
