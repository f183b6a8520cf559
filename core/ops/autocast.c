#include "ops/autocast.h"

#include "base/scope.h"
#include "ops/copy.h"
#include "ops/rounding.h"

#include <string.h>

/* These follow PyTorch's lists for CUDA. Any other op runs in the dtype of its arguments. */
static const char *const in_bfloat16[] = {"linear",
                                          "matmul",
                                          "conv1d",
                                          "conv2d",
                                          "conv3d",
                                          "conv_transpose1d",
                                          "conv_transpose2d",
                                          "conv_transpose3d",
                                          "scaled_dot_product_attention",
                                          "self_attention",
                                          "gelu_mlp",
                                          "dot",
                                          "mm",
                                          "bmm",
                                          "addmm",
                                          "baddbmm",
                                          "einsum",
                                          "mv",
                                          "addmv",
                                          "addr",
                                          "addbmm",
                                          "inner",
                                          "dot",
                                          "prelu",
                                          "bilinear"};

// clang-format off
static const char *const in_float32[] = {
    "cross_entropy", "mse_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits",
    "nll_loss", "l1_loss", "smooth_l1_loss", "cosine_similarity", "softplus",
    "softmax", "log_softmax", "logsumexp", "layer_norm", "rms_norm", "norm", "normalize",
    "kl_div", "huber_loss", "poisson_nll_loss", "gaussian_nll_loss", "margin_ranking_loss", "hinge_embedding_loss",
    "cosine_embedding_loss", "triplet_margin_loss", "soft_margin_loss", "multi_margin_loss",
    "multilabel_margin_loss", "multilabel_soft_margin_loss", "pairwise_distance", "pdist",
    "softmin", "gumbel_softmax", "group_norm", "grid_sample", "affine_grid",
    "sum", "prod", "cumsum", "cumprod", "cdist",
    "exp", "expm1", "log", "log1p", "log2", "log10", "pow", "reciprocal", "rsqrt",
    "tan", "asin", "acos", "sinh", "cosh", "erfinv", "renorm"};
// clang-format on

static const char *const widen_their_input[] = {"cross_entropy", "layer_norm", "rms_norm"};

const char lk_autocast_scope_key;

bool lk_autocast_is_enabled(void) {
  const lk_scope *scope = lk_scope_find(&lk_autocast_scope_key);
  return scope && scope->value;
}

lk_dtype lk_autocast_widened(lk_dtype dtype) {
  return lk_dtype_is_floating(dtype) && lk_autocast_is_enabled() ? lk_dtype_widened(dtype) : dtype;
}

static bool is_listed(const lk_op *op, const char *const *names, int count) {
  for (int i = 0; i < count; i++) {
    if (strcmp(op->name, names[i]) == 0) return true;
  }
  return false;
}

/* float64 is taken to be deliberate. */
static bool is_converted(lk_dtype dtype) { return lk_dtype_is_floating(dtype) && dtype != LK_FLOAT64; }

static bool is_convertible(const lk_parameter *parameter, const lk_value *value) {
  bool takes_tensor = parameter->type == LK_TYPE_TENSOR || parameter->type == LK_TYPE_OPERAND;
  return takes_tensor && value->given && value->tensor && is_converted(lk_tensor_dtype(value->tensor));
}

static lk_status convert_list(lk_dtype dtype, const lk_tensor_list *list, lk_tensor_list *out) {
  LK_TRY(lk_tensor_list_new(list->count, out));
  for (int64_t i = 0; i < list->count; i++) {
    lk_tensor *x = list->items[i];
    LK_TRY(lk_to(x, is_converted(lk_tensor_dtype(x)) ? dtype : lk_tensor_dtype(x), lk_tensor_device(x),
                 &out->items[i]));
  }
  return LK_OK;
}

static lk_status call_in(lk_dtype dtype, const lk_op *op, const lk_signature *signature, const lk_value *in,
                         lk_results *out) {
  lk_value converted[LK_MAX_PARAMETERS];
  LK_AUTO_LIST lk_tensor_list owned = {0};
  LK_AUTO_LIST lk_tensor_list listed = {0}; /* No op takes two lists. */
  LK_TRY(lk_tensor_list_new(signature->count, &owned));
  for (int i = 0; i < signature->count; i++) {
    converted[i] = in[i];
    if (signature->parameter[i].type == LK_TYPE_TENSORS && in[i].given) {
      LK_TRY(convert_list(dtype, &in[i].tensors, &listed));
      converted[i].tensors = listed;
    }
    if (!is_convertible(&signature->parameter[i], &in[i])) continue;
    if (i == 0 && is_listed(op, widen_their_input, LK_LENGTH(widen_their_input))) continue;
    LK_TRY(dtype == LK_BFLOAT16
               ? lk_round_for_autocast(in[i].tensor, &owned.items[i])
               : lk_to(in[i].tensor, dtype, lk_tensor_device(in[i].tensor), &owned.items[i]));
    converted[i].tensor = owned.items[i];
  }
  return op->call(converted, out);
}

lk_status lk_autocast_call(const lk_op *op, const lk_signature *signature, const lk_value *in,
                           lk_results *out) {
  if (!lk_autocast_is_enabled()) return op->call(in, out);
  if (is_listed(op, in_bfloat16, LK_LENGTH(in_bfloat16))) return call_in(LK_BFLOAT16, op, signature, in, out);
  if (is_listed(op, in_float32, LK_LENGTH(in_float32))) return call_in(LK_FLOAT32, op, signature, in, out);
  return op->call(in, out);
}
