#include "tensor/format.h"

#include "base/pool.h"

static lk_pool headers;

lk_status lk_tensor_on(lk_storage *storage, lk_dtype dtype, const lk_layout *layout, lk_tensor **out) {
  int64_t numel = 0;
  LK_TRY(lk_shape_count(&layout->shape, &numel));
  lk_tensor *tensor = lk_pool_take(&headers, sizeof *tensor);
  if (!tensor) return LK_FAIL(LK_ERROR_MEMORY, "out of host memory for a tensor's header");
  *tensor =
      (lk_tensor){.references = 1, .dtype = dtype, .numel = numel, .storage = storage, .layout = *layout};
  storage->references++;
  return lk_tensor_move(&tensor, out);
}

lk_status lk_tensor_alias(const lk_tensor *tensor, lk_layout layout, lk_tensor **out) {
  bool wants_channels_last = tensor->wants_channels_last; /* The alias may replace the tensor. */
  LK_TRY(lk_tensor_on(tensor->storage, tensor->dtype, &layout, out));
  (*out)->wants_channels_last = wants_channels_last;
  return LK_OK;
}

lk_status lk_tensor_new(const lk_shape *shape, lk_dtype dtype, lk_device *device, lk_tensor **out) {
  int64_t numel = 0;
  LK_TRY(lk_shape_count(shape, &numel));
  lk_storage *storage = NULL;
  lk_status status = lk_storage_new(device, (size_t)(numel * lk_dtype_size(dtype)), &storage);
  if (status != LK_OK) {
    lk_error_prefix("cannot allocate %s %s", lk_dtype_name(dtype), LK_SHAPE_TEXT(shape));
    return status;
  }
  lk_layout layout = lk_layout_contiguous(shape);
  status = lk_tensor_on(storage, dtype, &layout, out);
  lk_storage_release(storage);
  return status;
}

lk_status lk_tensor_new_like(const lk_tensor *model, lk_tensor **out) {
  return lk_tensor_new(&model->layout.shape, model->dtype, model->storage->device, out);
}

lk_tensor *lk_tensor_retain(lk_tensor *tensor) {
  if (tensor) tensor->references++;
  return tensor;
}

void lk_tensor_release(lk_tensor *tensor) {
  while (tensor && --tensor->references == 0) {
    lk_tensor *base = tensor->history.base;
    if (tensor->history.node) {
      if (tensor->history.on_release) tensor->history.on_release(tensor);
      lk_counted_release(tensor->history.node);
    }
    tensor->storage->savers -= tensor->history.is_saved;
    lk_storage_release(tensor->storage);
    lk_pool_give(&headers, tensor);
    tensor = base;
  }
}

void lk_tensor_swap_data(lk_tensor *tensor, lk_tensor *fresh) {
  lk_storage *old = tensor->storage;
  old->savers -= tensor->history.is_saved;
  tensor->history.is_saved = false;
  tensor->storage = fresh->storage;
  fresh->storage = old;
  tensor->layout = fresh->layout;
  tensor->dtype = fresh->dtype;
  tensor->wants_channels_last = fresh->wants_channels_last;
  tensor->history.rewrites = tensor->storage->rewrites;
  lk_tensor_clear(&tensor->history.base);
}

const lk_shape *lk_tensor_shape(const lk_tensor *tensor) { return &tensor->layout.shape; }

lk_dtype lk_tensor_dtype(const lk_tensor *tensor) { return tensor->dtype; }

lk_device *lk_tensor_device(const lk_tensor *tensor) { return tensor->storage->device; }

int64_t lk_tensor_numel(const lk_tensor *tensor) { return tensor->numel; }

bool lk_tensor_is_contiguous(const lk_tensor *tensor) {
  int64_t expected = 1;
  for (int dim = lk_tensor_ndim(tensor) - 1; dim >= 0; dim--) {
    int64_t size = lk_tensor_size(tensor, dim);
    if (size != 1 && tensor->layout.stride[dim] != expected) return tensor->numel == 0;
    expected *= size;
  }
  return true;
}

bool lk_tensor_is_exclusive(const lk_tensor *tensor) { return lk_tensor_is_exclusive_as(tensor, false); }

bool lk_tensor_is_exclusive_as(const lk_tensor *tensor, bool channels_last) {
  const lk_storage *storage = tensor->storage;
  return tensor->references == 1 && storage->references == 1 && !storage->lender &&
         !storage->owner.give_back && !tensor->history.node && storage->bytes == lk_tensor_bytes(tensor) &&
         lk_tensor_is_dense_as(tensor, channels_last);
}

lk_status lk_tensor_check_writable(const lk_tensor *tensor) {
  LK_REQUIRE(
      !lk_layout_repeats(&tensor->layout),
      "cannot write to an expanded tensor of shape %s, whose elements overlap in memory; clone it first",
      LK_SHAPE_TEXT(&tensor->layout.shape));
  return LK_OK;
}

lk_status lk_tensor_check_same_device(const lk_tensor *a, const lk_tensor *b) {
  LK_REQUIRE(a->storage->device == b->storage->device,
             "the tensors are on different devices, %s and %s; move one with :to(device)",
             a->storage->device->name, b->storage->device->name);
  return LK_OK;
}

lk_status lk_tensor_check_floating(const lk_tensor *tensor) {
  LK_REQUIRE(lk_dtype_is_floating(tensor->dtype),
             "expected a floating-point tensor, got %s; convert it with :to(\"float32\")",
             lk_dtype_name(tensor->dtype));
  return LK_OK;
}

lk_status lk_tensor_list_new(int64_t count, lk_tensor_list *out) {
  lk_tensor_list_clear(out);
  LK_TRY(LK_NEW(out->items, count));
  out->count = count;
  return LK_OK;
}

void lk_tensor_list_clear(lk_tensor_list *list) {
  for (int64_t i = 0; i < list->count; i++) lk_tensor_release(list->items[i]);
  free(list->items);
  *list = (lk_tensor_list){0};
}
