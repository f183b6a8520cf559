/* This is self-attention on the packed output of one linear layer. A bfloat16 kernel takes strides for what
 * it writes too, so the heads are never copied apart or together, in forward or in backward. */
#include "autograd/differentiable.h"
#include "ops/attention_plan.h"
#include "ops/join.h"
#include "ops/slice.h"
#include "ops/view.h"
#include "tensor/copy.h"

enum { PACKED, MASK, STATISTICS, RESULT }; /* what a node saves */
enum { PARTS = LK_VALUE + 1 };

/* Views [..., length, parts * heads * width] as `parts` tensors of [..., heads, length, width]. The list has
 * room for a mask after them. */
static lk_status split_heads(lk_tensor *x, int64_t parts, int64_t heads, lk_tensor_list *out) {
  lk_shape shape = x->layout.shape;
  int last = shape.ndim - 1;
  shape.size[last] /= parts * heads;
  LK_TRY(lk_shape_insert(&shape, last, heads));
  LK_TRY(lk_shape_insert(&shape, last, parts));
  LK_AUTO lk_tensor *whole = NULL;
  LK_TRY(lk_reshape(x, &shape, &whole));
  LK_TRY(lk_tensor_list_new(parts + 1, out));
  for (int64_t i = 0; i < parts; i++) {
    LK_TRY(lk_select(whole, last, i, &out->items[i]));
    LK_TRY(lk_transpose(out->items[i], last - 1, last, &out->items[i]));
  }
  return LK_OK;
}

static lk_status split_inputs(lk_tensor *packed, int64_t heads, lk_tensor *mask, lk_tensor_list *out) {
  LK_TRY(split_heads(packed, PARTS, heads, out));
  return lk_tensor_share(mask, &out->items[LK_MASK]);
}

static int64_t heads_of(const lk_attention_plan *plan) { return plan->batch.size[plan->batch.ndim - 1]; }

static lk_status packed_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const lk_attention_plan *plan = node->state;
  LK_AUTO_LIST lk_tensor_list inputs = {0};
  LK_AUTO_LIST lk_tensor_list gradients = {0};
  LK_AUTO_LIST lk_tensor_list result = {0};
  LK_AUTO_LIST lk_tensor_list grad_result = {0};
  LK_TRY(lk_tensor_new_like(node->saved[PACKED], &into[0]));
  LK_TRY(split_inputs(node->saved[PACKED], heads_of(plan), node->saved[MASK], &inputs));
  LK_TRY(split_heads(into[0], PARTS, heads_of(plan), &gradients));
  LK_TRY(split_heads(node->saved[RESULT], 1, heads_of(plan), &result));
  LK_TRY(split_heads(grad[0], 1, heads_of(plan), &grad_result));
  return lk_attention_run_backward(plan, inputs.items, node->saved[STATISTICS], result.items[0],
                                   grad_result.items[0], gradients.items);
}

static lk_status packed_differentiable(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const lk_attention_plan *plan = node->state;
  LK_AUTO lk_tensor *packed = NULL;
  LK_AUTO_LIST lk_tensor_list inputs = {0};
  LK_AUTO_LIST lk_tensor_list gradients = {0};
  LK_AUTO_LIST lk_tensor_list grad_result = {0};
  LK_TRY(lk_node_input(node, 0, node->saved[PACKED], &packed));
  LK_TRY(split_inputs(packed, heads_of(plan), node->saved[MASK], &inputs));
  LK_TRY(split_heads(grad[0], 1, heads_of(plan), &grad_result));
  LK_TRY(lk_tensor_list_new(PARTS, &gradients));
  LK_TRY(lk_attention_composed_backward(plan, inputs.items, grad_result.items[0], gradients.items));
  LK_TRY(lk_cat(&gradients, -3, &into[0]));
  LK_TRY(lk_transpose(into[0], -3, -2, &into[0]));
  return lk_flatten(into[0], -2, -1, &into[0]);
}

static lk_status fused(const lk_attention_plan *plan, lk_tensor *packed, lk_tensor *const *inputs,
                       lk_tensor **out) {
  static const lk_node_type type = {"self_attention", sizeof *plan, .backward = packed_backward,
                                    .differentiable_backward = packed_differentiable};
  lk_shape shape = packed->layout.shape;
  shape.size[shape.ndim - 1] /= PARTS;
  LK_AUTO lk_tensor *y = NULL;
  LK_AUTO lk_tensor *statistics = NULL;
  LK_TRY(lk_tensor_new(&shape, packed->dtype, packed->storage->device, &y));
  {
    LK_AUTO_LIST lk_tensor_list result = {0};
    LK_TRY(split_heads(y, 1, heads_of(plan), &result));
    LK_TRY(lk_attention_run(plan, inputs, result.items[0], &statistics));
  }
  lk_node *node = NULL;
  LK_TRY(lk_node_record(&type, &packed, 1, y, &node));
  if (node) *(lk_attention_plan *)node->state = *plan;
  lk_tensor *saved[] = {[PACKED] = packed, [MASK] = inputs[LK_MASK], [STATISTICS] = statistics, [RESULT] = y};
  for (int i = 0; node && i < LK_LENGTH(saved); i++) LK_TRY(lk_node_save(node, i, saved[i]));
  return lk_tensor_move(&y, out);
}

LK_FUNCTIONAL_OP(
    self_attention,
    "tensor qkv, integer num_heads, tensor? attn_mask, number dropout_p = 0, bool is_causal = false, "
    "*, number? scale -> tensor",
    "Attention over [..., length, 3 E], which packs the queries, keys and values. It gives [..., length, "
    "E].") {
  lk_tensor *packed = in[0].tensor;
  const lk_shape *shape = &packed->layout.shape;
  int64_t heads = in[1].integer;
  LK_REQUIRE(heads >= 1 && heads <= INT32_MAX, "num_heads must be a positive number, got %lld",
             (long long)heads);
  LK_REQUIRE(shape->ndim >= 2 && shape->size[shape->ndim - 1] % (PARTS * heads) == 0,
             "qkv has shape %s, but must be [..., length, 3 * num_heads * width] with num_heads = %lld",
             LK_SHAPE_TEXT(shape), (long long)heads);
  double usual_scale = lk_attention_usual_scale(shape->size[shape->ndim - 1] / (PARTS * heads));
  lk_attention_options options = {in[5].given ? in[5].number : usual_scale, in[3].number, in[4].flag};
  LK_AUTO_LIST lk_tensor_list inputs = {0};
  LK_TRY(split_inputs(packed, heads, in[2].tensor, &inputs));
  lk_tensor *const *x = inputs.items;

  lk_attention_plan plan;
  bool fuses = false;
  if (lk_attention_kernel_dtype(packed) == LK_BFLOAT16)
    LK_TRY(lk_attention_make_plan(x, &options, &plan, &fuses));
  if (fuses) return fused(&plan, packed, x, &out->tensor);
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_attention(x[LK_QUERY], x[LK_KEY], x[LK_VALUE], x[LK_MASK], &options, &y));
  LK_TRY(lk_transpose(y, -3, -2, &y));
  return lk_flatten(y, -2, -1, &out->tensor);
}
