-- The layers that load on first use. x and z are inputs, and y holds the weights. Each case's last result spells the
-- names in the layer's state, and its weights are taken in the order of its parameters.
local input = require("ops.harness.input")
local lk = require("lockstep")
local cases, _, program = require("ops.harness.family").new()
local float64 = input.float64

local LUA = "local nn = lk.nn; local m = %s; local names = require('ops.harness.nested')(m, y); %s"

--- The twin of harness/nested.lua.
local PYTHON = table.concat({
  "nn = torch.nn",
  "layer = (%s).to(y.dtype)",
  "names = torch.tensor(list(' '.join(sorted(layer.state_dict())).encode()), dtype=torch.int64)",
  "[b.copy_((torch.arange(b.numel()).double().cos() / 4 + 0.5).view(b.shape)) for b in layer.buffers() "
  .. "if b.is_floating_point()]",
  "own = dict(layer.named_parameters())",
  "parts = y.split([p.numel() for p in own.values()]) if own else []",
  "weights = {name: part.view(p.shape) for (name, p), part in zip(own.items(), parts)}",
  "m = lambda *args, **options: torch.func.functional_call(layer, weights, args, options)",
  "%s",
}, "; ")

--- Translates the little Lua that these cases use. A table that starts with a name holds keyword arguments.
local function in_python(lua)
  local words = { ["true"] = "True", ["false"] = "False", ["nil"] = "None", lk = "torch", ["local"] = "" }
  local text = lua:gsub("{ ([%w_]+ = [^{}]*) }", "%1"):gsub("{", "("):gsub("}", ",)"):gsub(":", "."):gsub("%a+", words)
  return (text:gsub("^ ", ""):gsub("m%.training = False", "layer.eval()"):gsub("m%.", "layer."))
end

--- `body` ends by returning the results, and `python` replaces the constructor where Python's differs.
local function layer(constructor, body, x, z, python)
  local count, module = 0, assert(load("local nn = ...; return " .. constructor))(lk.nn)
  for _, parameter in ipairs(module:parameters()) do
    count = count + parameter:numel()
  end
  local before, results = body:match("^(.-)return (.*)$")
  local tail = ("%sr = %s; return *(v for v in (r if type(r) is tuple else [r]) if v is not None), names")
    :format(in_python(before), in_python(results))
  local y = float64({ count }, -1, 1)
  program(LUA:format(constructor, ("%slocal r = { %s }; r[#r + 1] = names; return r"):format(before, results)),
    PYTHON:format(python or in_python(constructor), tail), x, count > 0 and y or y:constant(), z)
end

local function simple(x, ...)
  for _, constructor in ipairs({ ... }) do
    layer("nn." .. constructor, "return m(x)", x())
  end
end

local function of_shape(...)
  local shape = { ... }
  return function()
    return float64(shape, -4, 4)
  end
end

simple(of_shape(2, 4), "ELU(0.5)", "CELU(2)", "SELU()", "Mish()", "LogSigmoid()", "Softsign()", "Hardtanh(-2, 3)",
  "ReLU6()", "Hardswish()", "Hardshrink(1)", "Softshrink(1)", "Tanhshrink()", "Threshold(1, -5)", "RReLU(0.25, 0.25)",
  "GLU()", "Softmin(-1)", "PReLU()", "PReLU(4)", "AlphaDropout(1)", "FeatureAlphaDropout(1)", "Dropout1d(1)",
  "Unflatten(-1, { 2, 2 })", "ZeroPad1d({ 1, 2 })", "ConstantPad2d(1, 2.5)", "ReflectionPad1d(2)")
layer("nn.Hardsigmoid()", "return m(x:detach())", float64({ 4 }, -4, 4))
layer("nn.Sequential(nn.RReLU(), nn.AlphaDropout(), nn.Dropout3d()):eval()", "return m(x)", float64 { 1, 2, 1, 2 })
simple(of_shape(2, 2, 6), "MaxPool1d(3, 2, 1, { return_indices = true, ceil_mode = true })", "AvgPool1d(2, 1, 1)",
  "AdaptiveMaxPool1d(4)", "AdaptiveAvgPool1d(4)", "LPPool1d(2, 2)", "GroupNorm(1, 2)", "GroupNorm(2, 2, 0.1, false)",
  "GroupNorm(2, 2, { bias = false })", "InstanceNorm1d(2)", "InstanceNorm2d(2, { affine = true })", "Softmax2d()",
  "LocalResponseNorm(2, 0.5)", "Upsample({ scale_factor = 1.5, mode = 'linear' })", "ChannelShuffle(2)",
  "Fold({ 3, 3 }, { 1, 2 })", "CircularPad1d({ 1, 0 })", "ReplicationPad2d({ 1, 0, 0, 2 })")
simple(of_shape(1, 4, 2, 4), "MaxPool3d(2)", "AvgPool3d({ 2, 1, 2 }, { divisor_override = 3 })", "LPPool2d(2, 2)",
  "LPPool3d(2, 2)", "AdaptiveMaxPool3d({ nil, nil, 2 })", "AdaptiveAvgPool3d({ 3, 1, 2 })", "InstanceNorm3d(1)",
  "PixelShuffle(2)",
  "PixelUnshuffle(2)", "Unfold(2, { stride = 2 })", "Upsample({ 3, 3 })", "UpsamplingNearest2d({ scale_factor = 2 })",
  "UpsamplingBilinear2d(3)", "ZeroPad3d({ 1, 0, 0, 0, 0, -1 })")
layer("nn.MaxUnpool1d(2)", "return m(x, z, { 5 })", float64 { 1, 2 }, input.int64.of { { 1, 2 } })
layer("nn.Bilinear(3, 2, 2)", "return m(x, z)", float64 { 2, 3 }, float64 { 2, 2 })
layer("nn.InstanceNorm1d(2, { affine = true, track_running_stats = true, momentum = 0.3 })",
  "local a = m(x); m.training = false; return a, m(x):detach(), m.running_mean, m.running_var, m.num_batches_tracked",
  float64 { 3, 2, 4 })

for _, constructor in ipairs({ "KLDivLoss({ reduction = 'batchmean', log_target = true })", "HuberLoss('sum', 0.5)",
  "PoissonNLLLoss({ reduction = 'none' })", "HingeEmbeddingLoss(2)", "SoftMarginLoss()", "MultiLabelSoftMarginLoss()",
  "CosineSimilarity(-1)", "PairwiseDistance(1, 0.1, true)" }) do
  layer("nn." .. constructor, "return m(x, z)", float64 { 2, 3 }, float64 { 2, 3 }:constant())
end
for _, constructor in ipairs({ "GaussianNLLLoss({ full = true })", "MarginRankingLoss(0.5)",
  "TripletMarginLoss(2, 1, { swap = true })", "TripletMarginWithDistanceLoss({ margin = 2 })" }) do
  layer("nn." .. constructor, "return m(x, z, z:exp())", float64 { 2, 3 }, float64 { 2, 3 })
end
layer("nn.CosineEmbeddingLoss(-0.5)", "return m(x, x:exp(), z)", float64 { 2, 3 }, input.int64.of { 1, -1 })
layer("nn.MultiMarginLoss(2, 0.5)", "return m(x, z)", float64 { 2, 3 }, input.int64.of { 2, 0 })
layer("nn.MultiLabelMarginLoss()", "return m(x, z)", float64 { 3 }, input.int64.of { 2, 0, -1 })

local PADDING = input.bool.of { { 0, 0, 0 }, { 0, 0, 1 } }
for _, weights in ipairs({ "true", "false" }) do
  local function attention(settings, inputs, options, x, z)
    layer(("nn.MultiheadAttention(4, 2, { %s })"):format(settings),
      ("return m(%s, { need_weights = %s%s })"):format(inputs, weights, options), x, z)
  end
  attention("dropout = 0", "x, x, x", "", float64 { 3, 2, 4 })
  attention("batch_first = true", "x, x, x", ", key_padding_mask = z", float64 { 2, 3, 4 }, PADDING)
  attention("bias = false", "x, x, x", ", attn_mask = z, average_attn_weights = false", float64 { 3, 2, 4 },
    float64 { 4, 3, 3 })
  attention("batch_first = true", "x, x, x", ", attn_mask = z:gt(9):eq(false):triu(1), is_causal = true",
    float64 { 2, 3, 4 }, float64 { 3, 3 }:constant())
  attention("kdim = 3, vdim = 3", "x, z, z:sin()", "", float64 { 2, 2, 4 }, float64 { 3, 2, 3 })
  attention("add_bias_kv = true, add_zero_attn = true", "x, x:cos(), x", ", key_padding_mask = z", float64 { 3, 2, 4 },
    PADDING)
  attention("batch_first = true", "x, z, z", "", float64 { 2, 4 }, float64 { 3, 4 })
  attention("dropout = 1", "x, x, x", "", float64 { 3, 2, 4 })
  attention("dropout = 0", "x, x, x", ", attn_mask = z, key_padding_mask = z:narrow(-2, -2, 2):exp()",
    float64 { 3, 2, 4 },
    float64 { 3, 3 }:constant())
  attention("dropout = 0", "x, z, z", "", float64 { 3, 2, 4 }, float64 { 3, 1, 4 })
  attention("dropout = 0", "x, x, x", ", key_padding_mask = z:t()", float64 { 3, 2, 4 }, PADDING)
end

for _, settings in ipairs({ "", ", norm_first = true, activation = 'gelu', bias = false" }) do
  local encoder = ("nn.TransformerEncoderLayer(4, 2, 3, 0, { batch_first = true%s })"):format(settings)
  local decoder = encoder:gsub("Encoder", "Decoder")
  layer(encoder, "return m(x, nil, z)", float64 { 2, 3, 4 }, PADDING)
  layer(decoder, "return m(x, x:cos(), { memory_key_padding_mask = z })", float64 { 2, 3, 4 }, PADDING)
  layer(("nn.TransformerEncoder(%s, 2, nn.LayerNorm(4))"):format(encoder), "return m(x, z)", float64 { 2, 3, 4 },
    float64 { 3, 3 }:constant())
  layer(("nn.TransformerDecoder(%s, 2)"):format(decoder), "return m(x, z)", float64 { 2, 3, 4 }, float64 { 2, 2, 4 })
end
layer("nn.TransformerEncoderLayer(2, 1, 2, 0, nn.PReLU())", "return m(x)", float64 { 3, 2 })
layer("nn.Transformer(4, 2, 1, 2, 3, 0)",
  "local mask = nn.Transformer.generate_square_subsequent_mask(3):to(x.device); "
  .. "return m(x, x:cos(), { tgt_mask = mask, src_key_padding_mask = z, memory_key_padding_mask = z })",
  float64 { 3, 2, 4 }, PADDING)

for _, utils in ipairs({ "nn.utils.", "nn.utils.parametrizations." }) do
  local images = function() return float64 { 1, 2, 3, 3 } end
  layer(utils .. "weight_norm(nn.Linear(3, 2))", "return m(x)", float64 { 2, 3 })
  layer(utils .. "weight_norm(nn.Linear(3, 2), 'bias')", "return m(x)", float64 { 2, 3 })
  layer(utils .. "weight_norm(nn.Conv2d(2, 3, 2), { dim = 3 })", "return m(x)", images(), nil,
    utils .. "weight_norm(nn.Conv2d(2, 3, 2), dim=2)")
  layer(utils .. "weight_norm(nn.Linear(3, 2), 'weight', false)", "return m(x)", float64 { 2, 3 }, nil,
    utils .. "weight_norm(nn.Linear(3, 2), dim=None)")
  layer(utils .. "spectral_norm(nn.Linear(3, 2)):eval()", "return m(x)", float64 { 2, 3 })
  layer(utils .. "spectral_norm(nn.Conv2d(2, 3, 2), { n_power_iterations = 2 })", "return m(x), m(x:detach())",
    images())
end

return cases
