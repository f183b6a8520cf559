-- Label smoothing, the other losses, and the activations that have settings.
local input = require("ops.harness.input")
local cases, case, program = require("ops.harness.family").new()
local int64, float64 = input.int64, input.float64

local NAN, INF = 0 / 0, math.huge

local function chances(shape)
  return float64(shape, 0.05, 0.95)
end

local function weights(shape)
  return float64(shape, 0.5, 2):constant()
end

for _, reduction in ipairs({ "mean", "sum", "none" }) do
  local smoothed = { reduction = reduction, label_smoothing = 0.1 }
  case("cross_entropy", float64 { 2, 3 }, int64.of { 2, 0 }, smoothed)
  case("cross_entropy", float64 { 3, 3 }, int64.of { 1, -100, 0 }, weights { 3 }, smoothed)
  case("cross_entropy", float64 { 1, 3, 2 }, int64.of { { 1, 2 } }, weights { 3 }, smoothed)
  case("cross_entropy", float64 { 2, 3 }, chances { 2, 3 }, weights { 3 }, smoothed)
  case("cross_entropy", float64 { 0, 3 }, int64 { 0 }, smoothed)

  local options = { reduction = reduction }
  case("nll_loss", float64 { 2, 3 }, int64.of { 2, 0 }, options)
  case("nll_loss", float64 { 3, 3 }, int64.of { 1, -100, 0 }, weights { 3 }, options)
  case("nll_loss", float64 { 2, 3, 2 }, int64.of { { 1, 2 }, { 0, 1 } }, { reduction = reduction, ignore_index = 1 })
  case("nll_loss", float64 { 3 }, int64.of(1), weights { 3 }, options)
  case("nll_loss", float64 { 0, 3 }, int64 { 0 }, options)
  case("l1_loss", float64 { 2, 3 }, float64 { 2, 3 }, options)
  case("smooth_l1_loss", float64({ 2, 3 }, -3, 3), float64 { 2, 3 }, options)
  for _, op in ipairs({ "binary_cross_entropy", "binary_cross_entropy_with_logits" }) do
    case(op, chances { 2, 2 }, chances { 2, 2 }, weights { 2 }, options)
    case(op, chances {}, chances {}, options)
    case(op, chances { 0 }, chances { 0 }, options)
  end
  case("binary_cross_entropy_with_logits", float64 { 2, 2 }, chances { 2, 2 }, weights { 2, 1 },
    { reduction = reduction, pos_weight = weights { 2 } })
end
case("cross_entropy", float64 { 3 }, int64.of(1), { label_smoothing = 1 })
case("cross_entropy", float64 { 3 }, int64.of(1), { label_smoothing = 1.5 })
case("cross_entropy", float64.of { { -INF, 0 }, { 1, 2 } }, int64.of { 1, 1 },
  { label_smoothing = 0.1, reduction = "none" })
case("cross_entropy", float64({ 3, 2053 }, -9, 9), int64.of { 7, 3, 2052 }, weights { 2053 },
  { label_smoothing = 0.2, ignore_index = 3 })

case("binary_cross_entropy", float64.of { 0, 0, 1, 1 }, float64.of { 0, 1, 0, 1 }:constant(), { reduction = "none" })
case("binary_cross_entropy", float64.of { 1.5 }, float64.of { 1 })
case("binary_cross_entropy", float64.of { NAN }, float64.of { 1 })
case("binary_cross_entropy", float64.of { 0.5 }, float64.of { -1 })
case("binary_cross_entropy", chances { 2, 1 }, chances { 2 })
case("binary_cross_entropy_with_logits", float64.of { -1000, -1000, 0, 1000, 1000 }, float64.of { 0, 1, 1, 0, 1 },
  { reduction = "none" })
case("binary_cross_entropy_with_logits", float64 { 2, 1 }, chances { 2 })
case("binary_cross_entropy_with_logits", float64 { 2 }, chances { 2 }, { pos_weight = weights { 2, 2 } })

case("nll_loss", float64.of { { -INF, 0 }, { 1, 2 } }, int64.of { -100, 1 })
case("nll_loss", float64 { 1, 2 }, int64.of { -100 })
case("nll_loss", float64 { 1, 2 }, int64.of { 2 })
case("nll_loss", float64 { 1, 2 }, int64.of { -1 })
case("nll_loss", float64 { 2, 2 }, int64.of { 1 })
case("nll_loss", float64 { 2, 2 }, chances { 2 })

case("l1_loss", float64.of { 1, INF }, float64.of { 1, 0 }, { reduction = "none" })
for _, beta in ipairs({ 0, 0.3, -1 }) do
  case("smooth_l1_loss", float64 { 6 }, float64 { 6 }, { beta = beta })
end

case("one_hot", int64.of { { 0, 3 }, { 1, 1 } })
case("one_hot", int64.of(1), 3)
case("one_hot", int64 { 0 }, 2)
case("one_hot", int64 { 0 })
case("one_hot", int64.of { 2 }, 2)
case("one_hot", int64.of { -1 })
case("one_hot", int64.of { 0 }, 0)
case("one_hot", float64.of { 1 })

case("cosine_similarity", float64 { 2, 3 }, float64 { 2, 3 })
case("cosine_similarity", float64 { 2, 1, 3 }, float64 { 2, 3 }, -1)
case("cosine_similarity", float64 { 2, 1 }, float64 { 2, 3 }:constant())
case("cosine_similarity", float64.of { 0, 0 }:constant(), float64 { 2 }, 1)
case("cosine_similarity", float64 { 3 }, float64 { 3 })
case("cosine_similarity", int64 { 2, 2 }, int64 { 2, 2 })

case("leaky_relu", float64 { 2, 3 }, 0.2)
case("leaky_relu", float64.of { NAN, -INF, 0, INF })
program("local y = x * 2; lk.nn.functional.leaky_relu(y, 0.1, true); return y",
  "y = x * 2; F.leaky_relu(y, 0.1, True); return y", float64 { 4 })
case("softplus", float64({ 6 }, -4, 4), 2, 3)
case("softplus", float64.of { NAN, -1000, 0, 1000 })

for _, shape in ipairs({ {}, { 0 }, { 2, 3 } }) do
  case("leaky_relu", float64(shape))
  case("softplus", float64(shape, -4, 4))
  case("silu", float64(shape, -4, 4))
end
case("silu", float64.of { NAN, -1000, 0, 1000 })
program("local y = x * 2; lk.nn.functional.silu(y, true); return y", "y = x * 2; F.silu(y, True); return y",
  float64 { 3 })

for _, dtype in ipairs({ "float16", "bfloat16" }) do
  local maker = input[dtype]
  case("silu", maker { 3 })
  case("leaky_relu", maker { 3 })
  case("nll_loss", maker { 2, 3 }, int64.of { 2, 0 })
  case("cosine_similarity", maker { 2, 3 }:constant(), maker { 2, 3 }:constant())
  case("cross_entropy", maker { 2, 3 }, int64.of { 2, 0 }, { label_smoothing = 0.1 })
  case("binary_cross_entropy", maker({ 3 }, 0.1, 0.9), maker({ 3 }, 0, 1):constant())
  case("binary_cross_entropy_with_logits", maker { 3 }, maker({ 3 }, 0, 1):constant())
end

program("return lk.nn.LeakyReLU(0.2)(x)", "return torch.nn.LeakyReLU(0.2)(x)", float64 { 4 })
program("return lk.nn.Softplus(2)(x)", "return torch.nn.Softplus(2)(x)", float64 { 3 })
program("return lk.nn.NLLLoss(z, { ignore_index = 0 })(x, y)", "return torch.nn.NLLLoss(z, ignore_index=0)(x, y)",
  float64 { 2, 3 }, int64.of { 2, 0 }, weights { 3 })
program("return lk.nn.L1Loss({ reduction = 'sum' })(x, y)", "return torch.nn.L1Loss(reduction='sum')(x, y)",
  float64 { 3 }, float64 { 3 })
program("return lk.nn.SmoothL1Loss({ beta = 0.5 })(x, y)", "return torch.nn.SmoothL1Loss(beta=0.5)(x, y)",
  float64 { 4 }, float64 { 4 })
program("return lk.nn.SiLU()(x)", "return torch.nn.SiLU()(x)", float64 { 3 })
program("return lk.nn.CrossEntropyLoss({ weight = z, label_smoothing = 0.2 })(x, y)",
  "return torch.nn.CrossEntropyLoss(z, label_smoothing=0.2)(x, y)", float64 { 2, 3 }, int64.of { 2, 0 }, weights { 3 })
program("return lk.nn.BCELoss(z, { reduction = 'sum' })(x, y)", "return torch.nn.BCELoss(z, reduction='sum')(x, y)",
  chances { 3 }, chances { 3 }, weights { 3 })
program("return lk.nn.BCEWithLogitsLoss({ pos_weight = z })(x, y)",
  "return torch.nn.BCEWithLogitsLoss(pos_weight=z)(x, y)", float64 { 3 }, chances { 3 }, weights { 3 })

return cases
