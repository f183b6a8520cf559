#include "ops/slice.h"

#include "autograd/differentiable.h"
#include "autograd/leaf.h"
#include "tensor/copy.h"

#include <string.h>

enum { MOST_PARTS = 1 << 24 };

typedef struct slice_state {
  lk_shape whole;
  int dim;
  int64_t first, length, step;
  bool drops_dim;
} slice_state;

static lk_layout part_of(const lk_layout *whole, const slice_state *slice) {
  lk_layout part = lk_layout_narrow(whole, slice->dim, slice->first, slice->length);
  if (slice->length > 1) part.stride[slice->dim] *= slice->step;
  if (slice->drops_dim) {
    lk_shape_remove(&part.shape, slice->dim);
    memmove(part.stride + slice->dim, part.stride + slice->dim + 1,
            (size_t)(part.shape.ndim - slice->dim) * sizeof(int64_t));
  }
  return part;
}

/* A whole gradient for each slice would make a loop over a tensor's rows quadratic. */
static lk_status slice_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  (void)into;
  lk_tensor *whole = NULL;
  LK_AUTO lk_tensor *part = NULL;
  LK_AUTO lk_tensor *addend = NULL;
  LK_TRY(lk_node_gradient_sum(node, 0, &whole));
  LK_TRY(lk_tensor_alias(whole, part_of(&whole->layout, node->state), &part));
  LK_TRY(lk_gradient_conform(grad[0], &part->layout.shape, part->dtype, part->storage->device, &addend));
  return lk_tensor_add(part, addend);
}

static lk_status slice_map(const lk_node *node, lk_tensor *whole, lk_tensor **out) {
  return lk_tensor_alias(whole, part_of(&whole->layout, node->state), out);
}

static lk_status slice_transpose(const lk_node *node, lk_tensor *part, lk_tensor **out) {
  LK_AUTO lk_tensor *place = NULL;
  LK_TRY(
      lk_tensor_zeros(&((const slice_state *)node->state)->whole, part->dtype, part->storage->device, out));
  LK_TRY(slice_map(node, *out, &place));
  return lk_tensor_copy(place, part);
}

static lk_status slice_differentiable(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  return lk_node_transpose(node, slice_map, slice_transpose, grad[0], &into[0]);
}

static lk_status take(lk_tensor *x, const slice_state *slice, lk_tensor **out) {
  static const lk_node_type type = {"slice", sizeof(slice_state), .backward = slice_backward,
                                    .differentiable_backward = slice_differentiable, .is_linear = true};
  LK_AUTO lk_tensor *part = NULL;
  lk_node *node = NULL;
  LK_TRY(lk_tensor_alias(x, part_of(&x->layout, slice), &part));
  LK_TRY(lk_node_record_view(&type, x, part, &node));
  if (node) *(slice_state *)node->state = *slice;
  return lk_tensor_move(&part, out);
}

lk_status lk_slice(lk_tensor *x, int64_t dim, int64_t first, int64_t length, int64_t step, lk_tensor **out) {
  slice_state slice = {.whole = x->layout.shape, .length = length, .step = step};
  LK_TRY(lk_shape_real_dim(&slice.whole, dim, &slice.dim));
  LK_REQUIRE(step >= 1, "the step must be at least 1, got %lld", (long long)step);
  LK_REQUIRE(length >= 0, "the length cannot be negative, got %lld", (long long)length);
  int64_t size = slice.whole.size[slice.dim];
  slice.first = first < 0 ? first + size : first;
  bool fits =
      slice.first >= 0 && (length == 0 ? slice.first <= size
                                       : slice.first < size && length - 1 <= (size - 1 - slice.first) / step);
  LK_REQUIRE(fits, "%lld positions from position %lld are out of range for dimension %d of shape %s",
             (long long)length, lk_ordinal(first), slice.dim + 1, LK_SHAPE_TEXT(&slice.whole));
  return take(x, &slice, out);
}

lk_status lk_select(lk_tensor *x, int64_t dim, int64_t position, lk_tensor **out) {
  slice_state slice = {.whole = x->layout.shape, .length = 1, .step = 1, .drops_dim = true};
  LK_TRY(lk_shape_real_dim(&slice.whole, dim, &slice.dim));
  LK_TRY(lk_shape_position(&slice.whole, slice.dim, position, &slice.first));
  return take(x, &slice, out);
}

static lk_status split_evenly(lk_tensor *x, int dim, int64_t part_size, int64_t count, lk_tensor_list *out) {
  LK_REQUIRE(count <= MOST_PARTS, "%lld parts are too many; the limit is %d", (long long)count, MOST_PARTS);
  LK_TRY(lk_tensor_list_new(count, out));
  for (int64_t i = 0, first = 0; i < count; i++) {
    int64_t length = LK_MIN(part_size, lk_tensor_size(x, dim) - first);
    LK_TRY(lk_slice(x, dim, first, length, 1, &out->items[i]));
    first += length;
  }
  return LK_OK;
}

lk_status lk_split(lk_tensor *x, lk_sizes sizes, int64_t dim, lk_tensor_list *out) {
  int along = 0;
  LK_TRY(lk_shape_real_dim(&x->layout.shape, dim, &along));
  int64_t size = lk_tensor_size(x, along), first = 0;
  if (!sizes.is_list) {
    LK_REQUIRE(sizes.size[0] >= (size > 0), "the size of a part must be at least 1, got %lld",
               (long long)sizes.size[0]);
    return split_evenly(x, along, sizes.size[0], size == 0 ? 1 : (size - 1) / sizes.size[0] + 1, out);
  }
  LK_TRY(lk_tensor_list_new(sizes.count, out));
  for (int64_t i = 0; i < sizes.count; first += sizes.size[i++])
    LK_TRY(lk_slice(x, along, first, sizes.size[i], 1, &out->items[i]));
  LK_REQUIRE(first == size, "the sizes add up to %lld, but dimension %d of shape %s has %lld",
             (long long)first, along + 1, LK_SHAPE_TEXT(&x->layout.shape), (long long)size);
  return LK_OK;
}

LK_OP(narrow, "tensor x, index dim, index|tensor start, integer length -> tensor",
      "A range of positions along a dimension.") {
  lk_scalar start = lk_scalar_integer(in[2].index);
  if (in[2].is_tensor) LK_TRY(lk_tensor_item(in[2].tensor, &start));
  LK_REQUIRE(start.dtype == LK_INT64, "start must be an integer, got a %s tensor",
             lk_dtype_name(in[2].tensor->dtype));
  return lk_slice(in[0].tensor, in[1].index, start.as.integer, in[3].integer, 1, &out->tensor);
}

LK_OP(select, "tensor x, index dim, index index -> tensor",
      "One position along a dimension, which is dropped.") {
  return lk_select(in[0].tensor, in[1].index, in[2].index, &out->tensor);
}

LK_OP(split, "tensor x, sizes size, index dim = 1 -> tensors", "Parts of one size, or of a list of sizes.") {
  return lk_split(in[0].tensor, in[1].sizes, in[2].index, &out->list);
}

LK_OP(chunk, "tensor x, integer chunks, index dim = 1 -> tensors",
      "At most that many parts, of equal size but for the last.") {
  lk_tensor *x = in[0].tensor;
  int64_t chunks = in[1].integer;
  int dim = 0;
  LK_TRY(lk_shape_real_dim(&x->layout.shape, in[2].index, &dim));
  LK_REQUIRE(chunks >= 1, "the number of chunks must be at least 1, got %lld", (long long)chunks);
  int64_t size = lk_tensor_size(x, dim), part_size = (size - 1) / chunks + 1;
  return size == 0 ? split_evenly(x, dim, 0, chunks, &out->list)
                   : split_evenly(x, dim, part_size, LK_CEIL_DIV(size, part_size), &out->list);
}

LK_OP(unbind, "tensor x, index dim = 1 -> tensors", "Every position along a dimension, as select gives it.") {
  lk_tensor *x = in[0].tensor;
  int dim = 0;
  LK_TRY(lk_shape_real_dim(&x->layout.shape, in[1].index, &dim));
  LK_TRY(split_evenly(x, dim, 1, lk_tensor_size(x, dim), &out->list));
  for (int64_t i = 0; i < out->list.count; i++) LK_TRY(lk_select(x, dim, i, &out->list.items[i]));
  return LK_OK;
}
