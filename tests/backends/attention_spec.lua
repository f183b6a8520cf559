-- Fused attention in bfloat16 on CUDA, against float64 on the CPU.
local expect = require("support.expect")
local gpu = require("backends.gpu")
local job = require("support.job")
local lk = require("lockstep")
local attend = lk.nn.functional.scaled_dot_product_attention

local FUSED = "scaled_dot_product_attention" -- the name of its node

local function random(shape)
  return lk.randn(shape):to("bfloat16")
end

--- The result and the gradients of the inputs that are `wanted`, and then whether it was fused.
local function observe(device, dtype, given, options, wanted)
  local inputs, leaves, moved = {}, {}, {}
  for i = 1, 3 do
    inputs[i] = given[i]:to(device, dtype):detach()
  end
  for i, input in ipairs(wanted or { 1, 2, 3 }) do
    leaves[i] = inputs[input]:requires_grad_()
  end
  for name, value in pairs(options) do
    moved[name] = name == "attn_mask" and value:to(device) or value
  end
  lk.manual_seed(3)
  local y = attend(inputs[1], inputs[2], inputs[3], moved)
  local grad = random(y.shape):to(device, dtype)
  return { y:detach(), table.unpack(lk.autograd.grad((y * grad):sum(), leaves)) }, y.grad_fn == FUSED
end

--- A broken kernel would fail its self-check, and the composed path would then give the right results.
local function agrees(given, options, wanted, is_composed)
  local actual, is_fused = observe("cuda", "bfloat16", given, options, wanted)
  assert(is_fused == not is_composed, "the value came from the wrong path")
  for i, expected in ipairs((observe("cpu", "float64", given, options, wanted))) do
    assert.same({ "bfloat16", expected.shape }, { actual[i].dtype, actual[i].shape })
    local difference = (actual[i]:to("cpu", "float64") - expected):abs():max():item()
    assert(difference <= 0.015 * expected:abs():max():item(), ("the value %d is off by %g"):format(i, difference))
  end
end

local function inputs(queries, keys, width, value_width)
  return { random({ queries, width }), random({ keys, width }), random({ keys, value_width or width }) }
end

local function agrees_at_edges()
  local cases = { { 1, 2, 8 }, { 128, 128, 64 }, { 197, 70, 40, 16 }, { 17, 300, 64 }, { 131, 135, 8, 128 } }
  for _, sizes in ipairs(cases) do
    for _, causal in ipairs({ false, true }) do
      agrees(inputs(table.unpack(sizes)), { is_causal = causal })
    end
  end
end

describe("fused attention on CUDA #device", function()
  local on_cuda, on_simulator = gpu.spec_makers(it, pending)

  before_each(function()
    lk.manual_seed(7)
  end)

  on_cuda("is right at the edges of its tiles, causal or not", agrees_at_edges)

  on_simulator("is right there on a card that has no warpgroup products #simulator", function()
    job.on_ranks(1, agrees_at_edges, { env = { LOCKSTEP_SIM_HOPPER = "0" } })
  end)

  on_cuda("stays finite for huge scores", function()
    local given = inputs(9, 70, 8)
    local y = attend((given[1] * 1e6):to("cuda"), (given[2] * 1e6):to("cuda"), given[3]:to("cuda"))
    expect.equal(attend(given[1] * 1e6, given[2] * 1e6, given[3]), y)
  end)

  on_cuda("gives packed heads the bits of separate ones, and one packed gradient", function()
    local x, grad = random({ 2, 70, 96 }):to("cuda"):requires_grad_(), random({ 2, 70, 32 }):to("cuda")
    local mask = lk.rand({ 2, 1, 1, 70 }):gt(0.3):to("cuda")
    for _, options in ipairs({ { is_causal = true }, { attn_mask = mask, dropout_p = 0.5 } }) do
      local heads = x:view({ 2, 70, 3, 2, 16 }):permute({ 3, 1, 4, 2, 5 })
      lk.manual_seed(1)
      local apart = attend(heads[1], heads[2], heads[3], options):transpose(2, 3):flatten(3)
      lk.manual_seed(1)
      local packed = lk.nn.functional.self_attention(x, 2, options)
      assert.equal("self_attention", packed.grad_fn)
      expect.equal(apart, packed)
      expect.equal(lk.autograd.grad((apart * grad):sum(), x)[1], lk.autograd.grad((packed * grad):sum(), x)[1])
    end
  end)

  on_cuda("leaves the widths that it does not take to the composed path", function()
    for _, widths in ipairs({ { 12 }, { 8, 4 }, { 136 } }) do
      agrees(inputs(9, 11, table.unpack(widths)), { is_causal = true, dropout_p = 0.25 }, nil, true)
    end
  end)

  on_cuda("broadcasts heads, takes any scale, and gives only the gradients that are wanted", function()
    local given = { random({ 2, 3, 9, 16 }), random({ 2, 1, 11, 16 }), random({ 3, 11, 8 }) }
    for _, wanted in ipairs({ { 1, 2, 3 }, { 1 }, { 2 }, { 3 } }) do
      agrees(given, { scale = -0.4 }, wanted)
    end
  end)

  on_cuda("reads heads where they lie, and copies those that are misaligned", function()
    local x = random({ 2, 10, 56 }):to("cuda")
    for _, first in ipairs({ 1, 2 }) do
      local qkv = x:narrow(3, first, 48):view({ 2, 10, 3, 2, 8 }):permute({ 3, 1, 4, 2, 5 })
      expect.equal(attend(qkv[1]:clone(), qkv[2]:clone(), qkv[3]:clone()), attend(qkv[1], qkv[2], qkv[3]))
    end
  end)

  on_cuda("applies masks, and the dropout that the CPU draws", function()
    for _, width in ipairs({ 16, 72 }) do
      local given, visible = inputs(133, 135, width), lk.rand({ 133, 135 }):gt(0.3)
      given[1] = random({ width == 16 and 2 or 1, 133, width })
      visible[5], visible[{ 100, { 1, 70 } }] = false, false
      agrees(given, { attn_mask = visible, dropout_p = 0.25, is_causal = width == 16 })
    end
    agrees(inputs(20, 70, 8), { attn_mask = lk.randn({ 70 }) })
    agrees(inputs(5, 5, 8), { dropout_p = 1 })
  end)

  on_cuda("lets its result be changed in place, as the CPU does", function()
    local x = random({ 9, 8 }):to("cuda"):requires_grad_()
    expect.equal(lk.autograd.grad((attend(x, x, x) * 2):sum(), { x })[1],
      lk.autograd.grad(attend(x, x, x):mul_(2):sum(), { x })[1])
  end)

  on_cuda("gives the CPU's loss and gradients for a GPT under autocast", function()
    package.path = "scripts/train/?.lua;" .. package.path
    local GPT = require("gpt.model")
    local function gradients(device)
      lk.manual_seed(5)
      local model = GPT(GPT.config({ vocab_size = 40, n_positions = 24, n_embd = 32, n_head = 2, n_layer = 2 }))
      local ids = lk.randint(0, 40, { 2, 24 }):to(device)
      model:to(device)
      local loss = lk.autocast("bfloat16", function()
        return lk.nn.functional.cross_entropy(model(ids):flatten(1, 2), ids:flatten())
      end)
      return { loss:detach(), table.unpack(lk.autograd.grad(loss, model:parameters())) }
    end
    local actual = gradients("cuda")
    for i, expected in ipairs(gradients("cpu")) do
      local difference = (actual[i]:to("cpu") - expected):norm():item()
      assert(difference <= 0.02 * expected:norm():item(), ("the value %d is off by %g"):format(i, difference))
    end
  end)

  on_cuda("does not hide a NaN as a masked row", function()
    local x = lk.ones({ 8, 8 }, { device = "cuda", dtype = "bfloat16" })
    expect.equal(0 / 0, attend(x * (0 / 0), x, x, x:gt(0))[{ 1, 1 }])
  end)

  on_cuda("draws new dropout in each replay of a graph", function()
    local x = random({ 12, 8 }):to("cuda")
    local function step(input)
      return attend(input, input, input, { dropout_p = 0.5 })
    end
    local function four_calls(fn)
      lk.manual_seed(1)
      return lk.stack({ fn(x), fn(x), fn(x), fn(x) })
    end
    expect.equal(four_calls(step), four_calls(lk.capture(step)))
  end)

  on_cuda("needs memory linear in the length, where the composed path runs out", function()
    local length = 384
    local x = random({ length, 8 }):to("cuda"):requires_grad_()
    attend(x[{ { 1, 2 } }], x, x) -- the first use checks itself
    collectgarbage()
    lk.empty_cache("cuda")
    finally(function() lk.set_memory_limit(math.maxinteger, "cuda") end)
    local stats = lk.memory_stats("cuda")
    lk.set_memory_limit(stats.live + stats.cached + length * length, "cuda") -- a byte for each weight
    lk.autograd.checkpoint(attend, x, x, x, nil, 0, true):sum():backward()
    assert.same({ length, 8 }, x.grad.shape)
    local wide = x:float()
    expect.raises(function() attend(wide, wide, wide) end, "memory")
  end)
end)
