#include "ops/join.h"

#include "autograd/differentiable.h"
#include "ops/slice.h"
#include "ops/view.h"
#include "tensor/copy.h"
#include "tensor/format.h"

typedef struct cat_state {
  int dim;
  int64_t *lengths;
} cat_state;

static lk_status cat_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const cat_state *state = node->state;
  int64_t first = 0;
  for (int i = 0; i < node->input_count; first += state->lengths[i++]) {
    if (!lk_node_wants(node, i)) continue;
    lk_layout part = lk_layout_narrow(&grad[0]->layout, state->dim, first, state->lengths[i]);
    if (state->lengths[i] == 0) part.shape = node->inputs[i].node->outputs[node->inputs[i].output].shape;
    LK_TRY(lk_tensor_alias(grad[0], part, &into[i]));
  }
  return LK_OK;
}

static lk_status cat_differentiable(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const cat_state *state = node->state;
  int64_t first = 0;
  for (int i = 0; i < node->input_count; first += state->lengths[i++]) {
    if (!lk_node_wants(node, i)) continue;
    LK_TRY(lk_slice(grad[0], state->dim, first, state->lengths[i], 1, &into[i]));
    if (state->lengths[i] == 0) LK_TRY(lk_reshape(into[i], lk_node_input_shape(node, i), &into[i]));
  }
  return LK_OK;
}

static void cat_destroy(lk_node *node) { free(((cat_state *)node->state)->lengths); }

/* An empty vector joins any shape, so that a loop can grow a tensor from one. */
static bool is_placeholder(const lk_tensor *part) { return lk_tensor_ndim(part) == 1 && part->numel == 0; }

/* `model` is the part whose shape the others must match. */
static lk_status joint_shape(const lk_tensor_list *parts, int64_t model, int dim, lk_shape *shape,
                             lk_dtype *dtype) {
  const lk_tensor *first = parts->items[model];
  *shape = first->layout.shape;
  shape->size[dim] = 0;
  *dtype = first->dtype;
  for (int64_t i = 0; i < parts->count; i++) {
    const lk_tensor *part = parts->items[i];
    LK_TRY(lk_tensor_check_same_device(first, part));
    *dtype = lk_dtype_promote(*dtype, part->dtype);
    if (is_placeholder(part)) continue;
    lk_shape expected = first->layout.shape;
    if (lk_tensor_ndim(part) == expected.ndim) expected.size[dim] = lk_tensor_size(part, dim);
    LK_REQUIRE(
        lk_shape_equal(&expected, &part->layout.shape),
        "tensor %lld has shape %s and tensor %lld has shape %s, but they may differ only in dimension %d",
        lk_ordinal(i), LK_SHAPE_TEXT(&part->layout.shape), lk_ordinal(model),
        LK_SHAPE_TEXT(&first->layout.shape), dim + 1);
    LK_REQUIRE(!__builtin_add_overflow(shape->size[dim], expected.size[dim], &shape->size[dim]),
               "the result is too large");
  }
  return LK_OK;
}

lk_status lk_cat(const lk_tensor_list *parts, int64_t dim, lk_tensor **out) {
  static const lk_node_type type = {"cat",
                                    sizeof(cat_state),
                                    .backward = cat_backward,
                                    .differentiable_backward = cat_differentiable,
                                    .destroy = cat_destroy,
                                    .is_linear = true};
  LK_REQUIRE(parts->count > 0, "the list of tensors is empty");
  int along = 0;
  lk_shape shape;
  lk_dtype dtype;
  int64_t model = 0;
  while (model + 1 < parts->count && is_placeholder(parts->items[model])) model++;
  LK_TRY(lk_shape_real_dim(&parts->items[model]->layout.shape, dim, &along));
  LK_TRY(joint_shape(parts, model, along, &shape, &dtype));

  LK_AUTO lk_tensor *whole = NULL;
  LK_AUTO lk_tensor *place = NULL;
  LK_AUTO_FREE int64_t *lengths = NULL;
  bool channels_last = lk_tensor_keeps_channels_last(parts->items[model]);
  LK_TRY(lk_tensor_new_as(&shape, dtype, parts->items[0]->storage->device, channels_last, &whole));
  LK_TRY(LK_NEW(lengths, parts->count));
  for (int64_t i = 0, first = 0; i < parts->count; first += lengths[i++]) {
    if (is_placeholder(parts->items[i])) continue;
    lengths[i] = lk_tensor_size(parts->items[i], along);
    LK_TRY(lk_tensor_alias(whole, lk_layout_narrow(&whole->layout, along, first, lengths[i]), &place));
    LK_TRY(lk_tensor_copy(place, parts->items[i]));
  }
  lk_node *node = NULL;
  LK_TRY(lk_node_record(&type, parts->items, parts->count, whole, &node));
  if (node) {
    *(cat_state *)node->state = (cat_state){along, lengths};
    lengths = NULL;
  }
  return lk_tensor_move(&whole, out);
}

lk_status lk_stack(const lk_tensor_list *parts, int64_t dim, lk_tensor **out) {
  LK_AUTO_LIST lk_tensor_list layers = {0};
  LK_TRY(lk_tensor_list_new(parts->count, &layers));
  for (int64_t i = 0; i < parts->count; i++) {
    const lk_shape *first = &parts->items[0]->layout.shape, *shape = &parts->items[i]->layout.shape;
    LK_REQUIRE(lk_shape_equal(first, shape), "tensor %lld has shape %s, but tensor 1 has shape %s",
               lk_ordinal(i), LK_SHAPE_TEXT(shape), LK_SHAPE_TEXT(first));
    LK_TRY(lk_unsqueeze(parts->items[i], dim, &layers.items[i]));
  }
  return lk_cat(&layers, dim, out);
}

LK_OP(cat, "tensors tensors, index dim = 1 -> tensor", "Joins tensors along a dimension that they have.") {
  return lk_cat(&in[0].tensors, in[1].index, &out->tensor);
}

LK_OP(stack, "tensors tensors, index dim = 1 -> tensor",
      "Joins tensors of one shape along a new dimension.") {
  return lk_stack(&in[0].tensors, in[1].index, &out->tensor);
}
