--- Defines the less common losses, and the layers that measure distances. layers.lua has the other losses.
local F = require("lockstep.nn.functional")
local check = require("lockstep.check")
local layer = require("lockstep.nn.function_layer")

local number = check.range("a number", -math.huge, math.huge)
local reduction = { "reduction", check.one_of("mean", "sum", "none"), default = "mean" }
local weight, swap, full = { "weight", check.tensor }, { "swap", check.boolean }, { "full", check.boolean }
local norm = { "p", number, default = 2 }
local two, three = { inputs = 2 }, { inputs = 3 }

---@param default number
---@return lk.Setting
local function margin(default)
  return { "margin", number, default = default }
end

---@param default number
---@return lk.Setting
local function eps(default)
  return { "eps", check.non_negative, default = default }
end

---@class lk.Layers
local layers = {}

--- loss(log_probabilities, target) calls F.kl_div.
---@usage nn.KLDivLoss({ reduction = "mean", log_target })
layers.KLDivLoss = layer("KLDivLoss", F.kl_div, {
  { "reduction", check.one_of("batchmean", "mean", "sum", "none"), default = "mean" }, { "log_target", check.boolean },
}, two)
--- loss(log_probs, targets, input_lengths, target_lengths) calls F.ctc_loss.
---@usage nn.CTCLoss(blank = 0, { reduction = "mean", zero_infinity })
layers.CTCLoss = layer("CTCLoss", F.ctc_loss,
  { { "blank", check.count, default = 0 }, reduction, { "zero_infinity", check.boolean } }, { inputs = 4 })
--- loss(input, target) calls F.huber_loss.
---@usage nn.HuberLoss({ reduction = "mean", delta = 1 })
layers.HuberLoss = layer("HuberLoss", F.huber_loss, { reduction, { "delta", check.positive, default = 1 } }, two)
--- loss(input, target) calls F.poisson_nll_loss.
---@usage nn.PoissonNLLLoss({ log_input = true, full, eps = 1e-8, reduction = "mean" })
layers.PoissonNLLLoss = layer("PoissonNLLLoss", F.poisson_nll_loss,
  { { "log_input", check.boolean, default = true }, full, eps(1e-8), reduction }, two)
--- loss(input, target, var) calls F.gaussian_nll_loss.
---@usage nn.GaussianNLLLoss({ full, eps = 1e-6, reduction = "mean" })
layers.GaussianNLLLoss = layer("GaussianNLLLoss", F.gaussian_nll_loss, { full, eps(1e-6), reduction }, three)

--- loss(input1, input2, target) calls F.margin_ranking_loss.
---@usage nn.MarginRankingLoss(margin = 0, { reduction = "mean" })
layers.MarginRankingLoss = layer("MarginRankingLoss", F.margin_ranking_loss, { margin(0), reduction }, three)
--- loss(input, target) calls F.hinge_embedding_loss.
---@usage nn.HingeEmbeddingLoss(margin = 1, { reduction = "mean" })
layers.HingeEmbeddingLoss = layer("HingeEmbeddingLoss", F.hinge_embedding_loss, { margin(1), reduction }, two)
--- loss(input1, input2, target) calls F.cosine_embedding_loss.
---@usage nn.CosineEmbeddingLoss(margin = 0, { reduction = "mean" })
layers.CosineEmbeddingLoss = layer("CosineEmbeddingLoss", F.cosine_embedding_loss, { margin(0), reduction }, three)
--- loss(anchor, positive, negative) calls F.triplet_margin_loss.
---@usage nn.TripletMarginLoss(margin = 1, { p = 2, eps = 1e-6, swap, reduction = "mean" })
layers.TripletMarginLoss = layer("TripletMarginLoss", F.triplet_margin_loss,
  { margin(1), norm, eps(1e-6), swap, reduction }, three)
--- loss(anchor, positive, negative) calls F.triplet_margin_with_distance_loss.
---@usage nn.TripletMarginWithDistanceLoss({ distance_function, margin = 1, swap, reduction = "mean" })
layers.TripletMarginWithDistanceLoss = layer("TripletMarginWithDistanceLoss", F.triplet_margin_with_distance_loss,
  { { "distance_function", check.callable }, margin(1), swap, reduction }, three)
--- loss(input, target) calls F.soft_margin_loss.
---@usage nn.SoftMarginLoss({ reduction = "mean" })
layers.SoftMarginLoss = layer("SoftMarginLoss", F.soft_margin_loss, { reduction }, two)
--- loss(scores, target) calls F.multi_margin_loss.
---@usage nn.MultiMarginLoss({ p = 1, margin = 1, weight, reduction = "mean" })
layers.MultiMarginLoss = layer("MultiMarginLoss", F.multi_margin_loss,
  { { "p", check.range("1 or 2", 1, 2, true), default = 1 }, margin(1), weight, reduction }, two)
--- loss(scores, target) calls F.multilabel_margin_loss.
---@usage nn.MultiLabelMarginLoss({ reduction = "mean" })
layers.MultiLabelMarginLoss = layer("MultiLabelMarginLoss", F.multilabel_margin_loss, { reduction }, two)
--- loss(logits, target) calls F.multilabel_soft_margin_loss.
---@usage nn.MultiLabelSoftMarginLoss({ weight, reduction = "mean" })
layers.MultiLabelSoftMarginLoss = layer("MultiLabelSoftMarginLoss", F.multilabel_soft_margin_loss,
  { weight, reduction }, two)

--- Calls F.cosine_similarity.
---@usage nn.CosineSimilarity(dim = 2, eps = 1e-8)
layers.CosineSimilarity = layer("CosineSimilarity", F.cosine_similarity,
  { { "dim", check.integer, default = 2 }, eps(1e-8) }, two)
--- Calls F.pairwise_distance.
---@usage nn.PairwiseDistance(p = 2, eps = 1e-6, keepdim)
layers.PairwiseDistance = layer("PairwiseDistance", F.pairwise_distance,
  { norm, eps(1e-6), { "keepdim", check.boolean } }, two)

return layers
