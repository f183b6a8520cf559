#include "ops/pad.h"

#include "autograd/differentiable.h"
#include "ops/copy.h"
#include "ops/create.h"
#include "ops/index.h"
#include "tensor/copy.h"

#include <string.h>

static const char *const mode_names[] = {[LK_PAD_CONSTANT] = "constant",
                                         [LK_PAD_REFLECT] = "reflect",
                                         [LK_PAD_REPLICATE] = "replicate",
                                         [LK_PAD_CIRCULAR] = "circular"};

typedef struct margins {
  int64_t before[LK_MAX_DIMS], after[LK_MAX_DIMS];
} margins;

static lk_status read_margins(const lk_shape *shape, lk_sizes amounts, margins *out) {
  const int64_t most = INT64_MAX / 4;
  LK_REQUIRE(amounts.count % 2 == 0 && amounts.count / 2 <= shape->ndim,
             "pad needs two amounts for each of the last dimensions that it pads, got %lld for shape %s",
             (long long)amounts.count, LK_SHAPE_TEXT(shape));
  *out = (margins){0};
  for (int64_t pair = 0; pair < amounts.count / 2; pair++) {
    int dim = shape->ndim - 1 - (int)pair;
    int64_t before = amounts.size[2 * pair], after = amounts.size[2 * pair + 1], size = shape->size[dim];
    LK_REQUIRE(before <= most && after <= most && LK_MIN(before, 0) >= -size &&
                   LK_MIN(after, 0) >= -size - LK_MIN(before, 0),
               "cannot pad dimension %d of shape %s by %lld and %lld", dim + 1, LK_SHAPE_TEXT(shape),
               (long long)before, (long long)after);
    out->before[dim] = before;
    out->after[dim] = after;
  }
  return LK_OK;
}

static lk_status fill_part(lk_tensor *x, int dim, int64_t first, int64_t length, lk_scalar value) {
  if (length <= 0) return LK_OK;
  LK_AUTO lk_tensor *part = NULL;
  LK_TRY(lk_tensor_alias(x, lk_layout_narrow(&x->layout, dim, first, length), &part));
  return lk_tensor_fill(part, value);
}

/* Margins along the last dimension are many short runs, which take longer than filling everything. */
static lk_status fill_margins(lk_tensor *padded, const margins *pad, int sign, lk_scalar value) {
  int last = lk_tensor_ndim(padded) - 1;
  if (last >= 0 && LK_MAX(sign * pad->before[last], sign * pad->after[last]) > 0)
    return lk_tensor_fill(padded, value);
  for (int dim = 0; dim < last; dim++) {
    int64_t after = sign * pad->after[dim];
    LK_TRY(fill_part(padded, dim, 0, sign * pad->before[dim], value));
    LK_TRY(fill_part(padded, dim, lk_tensor_size(padded, dim) - after, after, value));
  }
  return LK_OK;
}

/* A `sign` of -1 takes the margins off again, which is the backward. */
static lk_status surround(lk_tensor *x, const margins *pad, int sign, lk_scalar value, lk_tensor **out) {
  lk_shape shape = x->layout.shape;
  for (int dim = 0; dim < shape.ndim; dim++) shape.size[dim] += sign * (pad->before[dim] + pad->after[dim]);
  LK_TRY(lk_tensor_new(&shape, x->dtype, x->storage->device, out));
  LK_TRY(lk_scalar_convert(value, x->dtype, &value));
  LK_TRY(fill_margins(*out, pad, sign, value));
  lk_layout from = x->layout, to = (*out)->layout;
  for (int dim = 0; dim < shape.ndim; dim++) {
    int64_t before = sign * pad->before[dim], after = sign * pad->after[dim];
    int64_t length = lk_tensor_size(x, dim) + LK_MIN(before, 0) + LK_MIN(after, 0);
    from = lk_layout_narrow(&from, dim, LK_MAX(-before, 0), length);
    to = lk_layout_narrow(&to, dim, LK_MAX(before, 0), length);
  }
  LK_AUTO lk_tensor *kept = NULL;
  LK_AUTO lk_tensor *middle = NULL;
  LK_TRY(lk_tensor_alias(x, from, &kept));
  LK_TRY(lk_tensor_alias(*out, to, &middle));
  return lk_tensor_copy(middle, kept);
}

static lk_status add_margins(const lk_node *node, lk_tensor *x, lk_tensor **out) {
  return surround(x, node->state, 1, lk_scalar_integer(0), out);
}

static lk_status remove_margins(const lk_node *node, lk_tensor *x, lk_tensor **out) {
  return surround(x, node->state, -1, lk_scalar_integer(0), out);
}

static lk_status constant_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  return remove_margins(node, grad[0], &into[0]);
}

static lk_status constant_differentiable(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  return lk_node_transpose(node, add_margins, remove_margins, grad[0], &into[0]);
}

static lk_status pad_with_constant(lk_tensor *x, const margins *pad, lk_scalar value, lk_tensor **out) {
  static const lk_node_type type = {"pad", sizeof *pad, .backward = constant_backward,
                                    .differentiable_backward = constant_differentiable};
  LK_AUTO lk_tensor *y = NULL;
  lk_node *node = NULL;
  LK_TRY(surround(x, pad, 1, value, &y));
  LK_TRY(lk_node_record(&type, &x, 1, y, &node));
  if (node) *(margins *)node->state = *pad;
  return lk_tensor_move(&y, out);
}

/* Returns the position that one outside [0, size) is copied from. */
static int64_t source_of(int64_t position, int64_t size, lk_pad_mode mode) {
  if (position >= 0 && position < size) return position;
  if (mode == LK_PAD_REFLECT) return position < 0 ? -position : 2 * (size - 1) - position;
  if (mode == LK_PAD_CIRCULAR) return position < 0 ? position + size : position - size;
  return position < 0 ? 0 : size - 1;
}

static lk_status pad_with_copies(lk_tensor **x, int dim, int64_t before, int64_t after, lk_pad_mode mode) {
  int64_t size = lk_tensor_size(*x, dim), first = 0;
  int64_t length = size + before + after;
  if (mode == LK_PAD_CIRCULAR) { /* it wraps around what cropping leaves */
    first = LK_MAX(-before, 0);
    size += LK_MIN(before, 0) + LK_MIN(after, 0);
  }
  int64_t most = mode == LK_PAD_REFLECT ? size - 1 : mode == LK_PAD_CIRCULAR || size == 0 ? size : INT64_MAX;
  LK_REQUIRE(LK_MAX(before, after) <= most, "dimension %d has size %lld, too small for %s padding of %lld",
             dim + 1, (long long)size, mode_names[mode], (long long)LK_MAX(before, after));
  LK_AUTO lk_tensor *index = NULL;
  LK_TRY(lk_tensor_new(&(lk_shape){1, {length}}, LK_INT64, lk_device_cpu(), &index));
  int64_t *sources = lk_tensor_data(index);
  for (int64_t i = 0; i < length; i++) sources[i] = first + source_of(i - before - first, size, mode);
  return lk_index(*x, dim, index, x);
}

lk_status lk_pad(lk_tensor *x, lk_sizes amounts, lk_pad_mode mode, lk_scalar value, lk_tensor **out) {
  margins pad;
  LK_TRY(read_margins(&x->layout.shape, amounts, &pad));
  if (mode == LK_PAD_CONSTANT) return pad_with_constant(x, &pad, value, out);
  LK_AUTO lk_tensor *y = lk_tensor_retain(x);
  for (int dim = lk_tensor_ndim(x) - 1; dim >= 0; dim--) {
    if (pad.before[dim] || pad.after[dim])
      LK_TRY(pad_with_copies(&y, dim, pad.before[dim], pad.after[dim], mode));
  }
  return y == x ? lk_clone(x, out) : lk_tensor_move(&y, out);
}

LK_FUNCTIONAL_OP(pad, "tensor x, sizes pad, string mode = constant, scalar? value -> tensor",
                 "Pads before and after each dimension, from the last. mode is \"constant\", \"reflect\", "
                 "\"replicate\" or \"circular\".") {
  int mode = 0;
  while (mode < LK_LENGTH(mode_names) && strcmp(in[2].string, mode_names[mode]) != 0) mode++;
  LK_REQUIRE(mode < LK_LENGTH(mode_names),
             "mode must be \"constant\", \"reflect\", \"replicate\" or \"circular\", got \"%s\"",
             in[2].string);
  lk_scalar value = in[3].given ? in[3].scalar : lk_scalar_integer(0);
  LK_REQUIRE(mode == LK_PAD_CONSTANT || lk_scalar_to_real(value) == 0, "%s padding takes no value",
             mode_names[mode]);
  return lk_pad(in[0].tensor, in[1].sizes, (lk_pad_mode)mode, value, &out->tensor);
}
