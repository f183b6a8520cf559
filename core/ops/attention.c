#include "ops/attention.h"

#include "autograd/differentiable.h"
#include "kernels/attention.h"
#include "ops/attention_plan.h"
#include "ops/view.h"
#include "tensor/copy.h"

enum { STATISTICS = LK_ATTENTION_INPUTS, RESULT }; /* saved after the inputs, for a bfloat16 kernel */

static int64_t size_from_end(const lk_tensor *x, int back) {
  return lk_tensor_size(x, lk_tensor_ndim(x) - back);
}

static lk_status attention_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const lk_attention_plan *plan = node->state;
  for (int i = LK_QUERY; i <= LK_VALUE; i++) {
    if (!lk_node_wants(node, i)) continue;
    const lk_tensor *x = node->saved[i];
    lk_shape shape = lk_attention_matrices(plan->batch, size_from_end(x, 2), size_from_end(x, 1));
    LK_TRY(lk_tensor_new(&shape, lk_attention_kernel_dtype(x), x->storage->device, &into[i]));
  }
  return lk_attention_run_backward(plan, node->saved, node->saved[STATISTICS], node->saved[RESULT], grad[0],
                                   into);
}

static lk_status attention_differentiable(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  LK_AUTO_LIST lk_tensor_list inputs = {0};
  LK_TRY(lk_tensor_list_new(LK_ATTENTION_INPUTS, &inputs));
  for (int i = LK_QUERY; i <= LK_VALUE; i++) LK_TRY(lk_node_input(node, i, node->saved[i], &inputs.items[i]));
  LK_TRY(lk_tensor_share(node->saved[LK_MASK], &inputs.items[LK_MASK]));
  return lk_attention_composed_backward(node->state, inputs.items, grad[0], into);
}

static lk_status fused(const lk_attention_plan *plan, lk_tensor *const *inputs, lk_tensor **out) {
  static const lk_node_type type = {"scaled_dot_product_attention", sizeof *plan,
                                    .backward = attention_backward,
                                    .differentiable_backward = attention_differentiable};
  const lk_tensor *query = inputs[LK_QUERY];
  lk_shape shape =
      lk_attention_matrices(plan->batch, size_from_end(query, 2), size_from_end(inputs[LK_VALUE], 1));
  LK_AUTO lk_tensor *y = NULL;
  LK_AUTO lk_tensor *statistics = NULL;
  LK_TRY(lk_tensor_new(&shape, lk_attention_kernel_dtype(query), query->storage->device, &y));
  LK_TRY(lk_attention_run(plan, inputs, y, &statistics));
  LK_TRY(lk_tensor_cast(&y, query->dtype));

  lk_node *node = NULL;
  LK_TRY(lk_node_record(&type, inputs, LK_VALUE + 1, y, &node));
  if (node) *(lk_attention_plan *)node->state = *plan;
  for (int i = 0; node && i < LK_ATTENTION_INPUTS; i++) LK_TRY(lk_node_save(node, i, inputs[i]));
  if (node && statistics) {
    LK_TRY(lk_node_save(node, STATISTICS, statistics));
    LK_AUTO lk_tensor *result = NULL; /* a copy, since on every other path a script may change it in place */
    LK_TRY(lk_tensor_duplicate(y, y->dtype, y->storage->device, &result));
    LK_TRY(lk_node_save(node, RESULT, result));
  }
  return lk_tensor_move(&y, out);
}

lk_status lk_attention(lk_tensor *query, lk_tensor *key, lk_tensor *value, lk_tensor *mask,
                       const lk_attention_options *options, lk_tensor **out) {
  lk_tensor *inputs[] = {query, key, value, mask};
  lk_attention_plan plan;
  bool fuses = false;
  LK_TRY(lk_attention_make_plan(inputs, options, &plan, &fuses));
  if (fuses) return fused(&plan, inputs, out);
  lk_shape scores = lk_attention_matrices(plan.batch, size_from_end(query, 2), size_from_end(key, 2));
  return lk_attention_composed(query, key, value, mask, options, &scores, out);
}

/* Gives each group of query heads a copy of the head that it shares. */
static lk_status repeat_heads(lk_tensor *x, const lk_tensor *query, lk_tensor **out) {
  LK_REQUIRE(lk_tensor_ndim(x) >= 3 && lk_tensor_ndim(query) >= 3,
             "enable_gqa needs tensors of shape [..., heads, length, width]");
  int dim = lk_tensor_ndim(x) - 3;
  int64_t heads = lk_tensor_size(x, dim), wanted = lk_tensor_size(query, lk_tensor_ndim(query) - 3);
  if (heads == wanted || heads == 1) return lk_tensor_share(x, out);
  LK_REQUIRE(heads > 0 && wanted % heads == 0, "%lld query heads cannot share %lld heads evenly",
             (long long)wanted, (long long)heads);
  LK_TRY(lk_unsqueeze(x, dim + 1, out));
  lk_shape shape = (*out)->layout.shape;
  shape.size[dim + 1] = wanted / heads;
  LK_TRY(lk_expand(*out, &shape, out));
  return lk_flatten(*out, dim, dim + 1, out);
}

LK_FUNCTIONAL_OP(scaled_dot_product_attention,
                 "tensor query, tensor key, tensor value, tensor? attn_mask, number dropout_p = 0, "
                 "bool is_causal = false, *, number? scale, bool enable_gqa = false -> tensor",
                 "For each query, the values averaged by the softmax of its products with the keys.") {
  lk_tensor *query = in[0].tensor;
  LK_AUTO lk_tensor *key = lk_tensor_retain(in[1].tensor);
  LK_AUTO lk_tensor *value = lk_tensor_retain(in[2].tensor);
  if (in[7].flag) LK_TRY(repeat_heads(in[1].tensor, query, &key));
  if (in[7].flag) LK_TRY(repeat_heads(in[2].tensor, query, &value));
  double usual_scale = lk_attention_usual_scale(lk_tensor_ndim(query) > 0 ? size_from_end(query, 1) : 0);
  lk_attention_options options = {in[6].given ? in[6].number : usual_scale, in[4].number, in[5].flag};
  return lk_attention(query, key, value, in[3].tensor, &options, &out->tensor);
}
