-- The losses that are made of other ops, and the distances.
local input = require("ops.harness.input")
local cases, case, program = require("ops.harness.family").new()
local float64, int64 = input.float64, input.int64

local function signs()
  return float64.of { 1, -1, -1, 1 }:constant()
end

for _, reduction in ipairs({ "mean", "sum", "none" }) do
  local how = { reduction = reduction }
  case("kl_div", float64 { 3, 4 }, float64({ 3, 4 }, 0.1, 1), how)
  case("huber_loss", float64 { 3, 4 }, float64 { 3, 4 }, how)
  case("poisson_nll_loss", float64 { 3, 4 }, float64({ 3, 4 }, 0, 4), how)
  case("gaussian_nll_loss", float64 { 3, 4 }, float64 { 3, 4 }, float64({ 3, 4 }, 0.5, 2), how)
  case("margin_ranking_loss", float64 { 4 }, float64 { 4 }, signs(), 0.5, how)
  case("hinge_embedding_loss", float64 { 3, 4 }, signs(), how)
  case("cosine_embedding_loss", float64 { 4, 3 }, float64 { 4, 3 }, signs(), -0.5, how)
  case("triplet_margin_loss", float64 { 4, 3 }, float64 { 4, 3 }, float64 { 4, 3 }, how)
  case("soft_margin_loss", float64 { 4 }, signs(), how)
  case("multilabel_soft_margin_loss", float64 { 3, 4 }, float64({ 3, 4 }, 0, 1), float64 { 4 }, how)
  case("multi_margin_loss", float64 { 3, 4 }, int64({ 3 }, 0, 3), how)
  case("multi_margin_loss", float64 { 4 }, int64.of(2), how)
  case("multilabel_margin_loss", float64 { 3, 4 }, int64.of { { 3, 0, -1, 1 }, { -1, 2, 2, 2 }, { 1, 1, 2, 0 } }, how)
  case("multilabel_margin_loss", float64 { 3 }, int64.of { 2, -1, 0 }, how)
end

for _, shape in ipairs({ { 3, 2, 2 }, { 4 }, {} }) do
  case("kl_div", float64(shape), float64(shape), { reduction = "batchmean", log_target = true })
end
case("kl_div", float64 { 3 }, float64.of { 0, 0.25, 0.75 }:constant())
case("kl_div", input.bfloat16 { 2, 3 }, input.bfloat16({ 2, 3 }, 0.1, 1), { reduction = "batchmean" })
case("kl_div", float64 { 3 }, float64 { 3 }, { reduction = "rows" })
case("huber_loss", float64 { 3, 4 }, float64 { 4 }, { delta = 0.4 })
case("huber_loss", float64 { 3 }, float64 { 3 }, { delta = 2, weight = float64 { 3 } })
case("huber_loss", float64 { 3 }, float64 { 3 }, { delta = 0 })
case("huber_loss", float64 { 0 }, float64 { 0 })
case("poisson_nll_loss", float64({ 6 }, 0.5, 3), float64({ 6 }, 0.2, 4), false, true, { eps = 0.01 })
case("gaussian_nll_loss", float64 { 3, 2 }, float64 { 3, 2 }, float64({ 3 }, 0.5, 2), true)
case("gaussian_nll_loss", float64 { 3 }, float64 { 3 }, float64.of { 0, 0.25, 2 }, false, 0.5)
case("gaussian_nll_loss", float64 { 3 }, float64 { 3 }, 0.5)
case("gaussian_nll_loss", float64 { 2 }, float64 { 2 }, float64.of { 1, -1 })
case("margin_ranking_loss", float64 { 4, 1 }, float64 { 4, 1 }, signs())
case("hinge_embedding_loss", float64 { 4 }, int64.of { 1, -1, 0, -1 }, 0.3)
case("cosine_embedding_loss", float64 { 3 }, float64 { 3 }, int64.of(1))
case("cosine_embedding_loss", float64 { 4 }, float64 { 4 }, signs())
case("triplet_margin_loss", float64 { 4, 3 }, float64 { 4, 3 }, float64 { 1, 3 }, 2, 1, 0.01, true)
case("triplet_margin_loss", float64 { 3 }, float64 { 3 }, float64 { 3 }, -1)
case("multi_margin_loss", float64 { 3, 4 }, int64({ 3 }, 0, 3), 2, 0.5, float64 { 4 }:constant())
case("multi_margin_loss", float64 { 2, 4 }, int64.of { 0, 4 })
case("multi_margin_loss", float64 { 2, 4 }, int64.of { 0, 1 }, 3)
case("multilabel_margin_loss", float64 { 2 }, int64.of { 2, -1 })

case("pairwise_distance", float64 { 4, 3 }, float64 { 3 })
case("pairwise_distance", float64 { 2, 3 }, float64 { 2, 3 }, 1, 0.1, true)
case("pairwise_distance", int64 { 3 }, int64 { 3 })
for _, p in ipairs({ 1, 2, 3, math.huge }) do
  case("pdist", float64 { 4, 3 }, p)
end
case("pdist", float64 { 1, 3 })
case("pdist", float64 { 3 })
program("return lk.nn.functional.triplet_margin_with_distance_loss(x, y, z, "
  .. "{ swap = true, margin = 2, distance_function = function(a, b) return (a - b):abs():sum(2) end })",
  "return F.triplet_margin_with_distance_loss(x, y, z, swap=True, margin=2, "
  .. "distance_function=lambda a, b: (a - b).abs().sum(1))", float64 { 4, 3 }, float64 { 4, 3 }, float64 { 4, 3 })

return cases
