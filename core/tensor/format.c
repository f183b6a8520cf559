#include "tensor/format.h"

#include "tensor/copy.h"

#include <string.h>

/* Gives the same elements as [batch, ..., channels]. */
static lk_layout with_channels_moved(const lk_layout *layout) {
  static const int of_images[] = {0, 2, 3, 1}, of_volumes[] = {0, 2, 3, 4, 1};
  return lk_layout_permute(layout, layout->shape.ndim == 4 ? of_images : of_volumes);
}

lk_layout lk_layout_dense_as(const lk_shape *shape, bool channels_last) {
  lk_layout layout = lk_layout_contiguous(shape);
  if (!channels_last) return layout;
  layout.stride[1] = 1;
  int64_t stride = LK_MAX(shape->size[1], 1);
  for (int dim = shape->ndim - 1; dim >= 2; dim--) {
    layout.stride[dim] = stride;
    stride *= LK_MAX(shape->size[dim], 1);
  }
  return layout;
}

bool lk_tensor_is_dense_as(const lk_tensor *tensor, bool channels_last) {
  if (!channels_last) return lk_tensor_is_contiguous(tensor);
  lk_tensor moved = {.numel = tensor->numel, .layout = with_channels_moved(&tensor->layout)};
  return lk_tensor_is_contiguous(&moved);
}

lk_status lk_tensor_new_as(const lk_shape *shape, lk_dtype dtype, lk_device *device, bool channels_last,
                           lk_tensor **out) {
  LK_TRY(lk_tensor_new(shape, dtype, device, out));
  if (!channels_last) return LK_OK;
  (*out)->layout = lk_layout_dense_as(&(*out)->layout.shape, true);
  (*out)->wants_channels_last = true;
  return LK_OK;
}

static lk_status alias_with_channels_moved(const lk_tensor *tensor, lk_tensor **out) {
  lk_layout layout = with_channels_moved(&tensor->layout);
  return lk_tensor_on(tensor->storage, tensor->dtype, &layout, out);
}

lk_status lk_tensor_duplicate_as(lk_tensor *tensor, lk_dtype dtype, lk_device *device, bool channels_last,
                                 lk_tensor **out) {
  if (!channels_last) return lk_tensor_duplicate(tensor, dtype, device, out);
  LK_AUTO lk_tensor *copy = NULL;
  LK_AUTO lk_tensor *to = NULL;
  LK_AUTO lk_tensor *from = NULL;
  LK_TRY(lk_tensor_new_as(&tensor->layout.shape, dtype, device, true, &copy));
  /* Seen in this order the copy is row-major, so bytes from another device land in it directly. */
  LK_TRY(alias_with_channels_moved(copy, &to));
  LK_TRY(alias_with_channels_moved(tensor, &from));
  LK_TRY(lk_tensor_copy(to, from));
  return lk_tensor_move(&copy, out);
}

lk_status lk_tensor_dense_as(lk_tensor *tensor, lk_dtype dtype, bool channels_last, lk_tensor **out) {
  if (tensor->dtype == dtype && lk_tensor_is_dense_as(tensor, channels_last))
    return lk_tensor_share(tensor, out);
  return lk_tensor_duplicate_as(tensor, dtype, tensor->storage->device, channels_last, out);
}

lk_status lk_tensor_cast_keeping_format(lk_tensor **tensor, lk_dtype dtype) {
  if ((*tensor)->dtype == dtype) return LK_OK;
  return lk_tensor_dense_as(*tensor, dtype, lk_tensor_keeps_channels_last(*tensor), tensor);
}

lk_status lk_format_parse(const char *name, const lk_tensor *tensor, bool *channels_last) {
  *channels_last = lk_tensor_keeps_channels_last(tensor);
  if (!name || strcmp(name, "preserve_format") == 0) return LK_OK;
  *channels_last = strcmp(name, "contiguous_format") != 0;
  if (!*channels_last) return LK_OK;
  int ndim = strcmp(name, "channels_last") == 0 ? 4 : strcmp(name, "channels_last_3d") == 0 ? 5 : 0;
  LK_REQUIRE(ndim,
             "memory_format must be \"channels_last\", \"channels_last_3d\", \"contiguous_format\" or "
             "\"preserve_format\", got \"%s\"",
             name);
  LK_REQUIRE(lk_tensor_ndim(tensor) == ndim, "memory_format \"%s\" needs %d dimensions, got shape %s", name,
             ndim, LK_SHAPE_TEXT(&tensor->layout.shape));
  return LK_OK;
}
