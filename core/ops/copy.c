#include "ops/copy.h"

#include "autograd/in_place.h"
#include "ops/op.h"
#include "ops/view.h"
#include "tensor/copy.h"
#include "tensor/format.h"

#include <string.h>

/* The engine converts the gradient back. */
static lk_status copy_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  (void)node;
  return lk_tensor_share(grad[0], &into[0]);
}

static lk_status copy(lk_tensor *x, lk_dtype dtype, lk_device *device, bool channels_last, lk_tensor **out) {
  static const lk_node_type type = {"copy", .backward = copy_backward,
                                    .differentiable_backward = copy_backward, .is_linear = true};
  LK_AUTO lk_tensor *y = NULL;
  lk_node *node = NULL;
  LK_TRY(lk_tensor_duplicate_as(x, dtype, device, channels_last, &y));
  LK_TRY(lk_node_record(&type, &x, 1, y, &node));
  return lk_tensor_move(&y, out);
}

lk_status lk_to(lk_tensor *x, lk_dtype dtype, lk_device *device, lk_tensor **out) {
  return dtype == x->dtype && device == x->storage->device
             ? lk_tensor_share(x, out)
             : copy(x, dtype, device, lk_tensor_keeps_channels_last(x), out);
}

lk_status lk_clone(lk_tensor *x, lk_tensor **out) {
  return copy(x, x->dtype, x->storage->device, false, out);
}

lk_status lk_clone_keeping_format(lk_tensor *x, lk_tensor **out) {
  return copy(x, x->dtype, x->storage->device, lk_tensor_keeps_channels_last(x), out);
}

/* A tensor that is laid out rightly, but would not pass the format on, needs only a view that does. */
static lk_status to_format(lk_tensor *x, lk_dtype dtype, lk_device *device, bool channels_last,
                           lk_tensor **out) {
  if (dtype != x->dtype || device != x->storage->device || !lk_tensor_is_dense_as(x, channels_last))
    return copy(x, dtype, device, channels_last, out);
  if (lk_tensor_keeps_channels_last(x) == channels_last) return lk_tensor_share(x, out);
  LK_TRY(lk_reshape(x, &x->layout.shape, out));
  (*out)->wants_channels_last = channels_last;
  return LK_OK;
}

lk_status lk_contiguous(lk_tensor *x, lk_tensor **out) {
  return lk_tensor_is_contiguous(x) ? lk_tensor_share(x, out) : lk_clone(x, out);
}

lk_status lk_detach(lk_tensor *x, lk_tensor **out) { return lk_tensor_alias(x, x->layout, out); }

lk_status lk_assign(lk_tensor *target, lk_operand source) {
  if (!source.tensor || lk_tensor_ndim(source.tensor) <= lk_tensor_ndim(target))
    return lk_in_place_assign(target, source);
  lk_shape shape = source.tensor->layout.shape;
  while (shape.ndim > lk_tensor_ndim(target) && shape.size[0] == 1) lk_shape_remove(&shape, 0);
  LK_AUTO lk_tensor *trimmed = NULL;
  LK_TRY(lk_reshape(source.tensor, &shape, &trimmed));
  return lk_in_place_assign(target, LK_TENSOR(trimmed));
}

lk_status lk_destination_parse(const char *name, lk_dtype *dtype, lk_device **device) {
  if (strncmp(name, "cpu", 3) == 0 || strncmp(name, "cuda", 4) == 0) return lk_device_get(name, device);
  LK_REQUIRE(lk_dtype_parse(name, dtype) == LK_OK, "%s; or a device, such as \"cpu\" or \"cuda:0\"",
             lk_error_message());
  return LK_OK;
}

LK_OP(to,
      "tensor x, string|tensor? target, string? other, *, dtype? dtype, device? device, string? "
      "memory_format -> "
      "tensor",
      "x on a device, as a dtype, with both those of another tensor, or in a memory_format such as "
      "\"channels_last\". It is x itself if nothing changes.") {
  lk_tensor *x = in[0].tensor;
  LK_REQUIRE(in[1].given || in[3].given || in[4].given || in[5].given,
             "give a device, a dtype or a memory_format");
  lk_dtype dtype = in[3].given ? in[3].dtype : x->dtype;
  lk_device *device = in[4].given ? in[4].device : x->storage->device;
  if (in[1].is_tensor) {
    LK_REQUIRE(!in[2].given && !in[3].given && !in[4].given,
               "give another tensor, or a device and a dtype, but not both");
    dtype = in[1].tensor->dtype;
    device = in[1].tensor->storage->device;
  }
  for (int i = 1; i <= 2; i++) {
    if (in[i].given && !in[i].is_tensor) LK_TRY(lk_destination_parse(in[i].string, &dtype, &device));
  }
  if (!in[5].given || strcmp(in[5].string, "preserve_format") == 0)
    return lk_to(x, dtype, device, &out->tensor);
  bool channels_last = false;
  LK_TRY(lk_format_parse(in[5].string, x, &channels_last));
  return to_format(x, dtype, device, channels_last, &out->tensor);
}

LK_OP(clone, "tensor x, *, string? memory_format -> tensor",
      "A copy, through which gradients flow. It is contiguous, unless x keeps channels last.") {
  lk_tensor *x = in[0].tensor;
  bool channels_last = false;
  LK_TRY(lk_format_parse(in[1].given ? in[1].string : NULL, x, &channels_last));
  return copy(x, x->dtype, x->storage->device, channels_last, &out->tensor);
}

LK_OP(contiguous, "tensor x, *, string? memory_format -> tensor",
      "x itself if its elements are in row-major order, or in that of memory_format, and otherwise a copy.") {
  lk_tensor *x = in[0].tensor;
  if (!in[1].given) return lk_contiguous(x, &out->tensor);
  bool channels_last = false;
  LK_TRY(lk_format_parse(in[1].string, x, &channels_last));
  return to_format(x, x->dtype, x->storage->device, channels_last, &out->tensor);
}

LK_OP(detach, "tensor x -> tensor", "The same memory, outside the graph.") {
  return lk_detach(in[0].tensor, &out->tensor);
}

static lk_status assign(lk_tensor *target, lk_operand source, lk_results *out) {
  LK_TRY(lk_assign(target, source));
  return lk_tensor_share(target, &out->tensor);
}

LK_OP(copy_, "tensor x, operand source -> tensor", "Overwrites x with source, from any device and dtype.") {
  return assign(in[0].tensor, in[1].operand, out);
}

LK_OP(fill_, "tensor x, operand value -> tensor", "Sets every element.") {
  return assign(in[0].tensor, in[1].operand, out);
}

LK_OP(zero_, "tensor x -> tensor", "Sets every element to zero.") {
  return assign(in[0].tensor, LK_INTEGER(0), out);
}
