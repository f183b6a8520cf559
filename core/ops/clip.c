#include "ops/clip.h"

#include "autograd/in_place.h"
#include "base/heap.h"
#include "device/kernel.h"
#include "kernels/clip.h"
#include "tensor/loop.h"

static lk_kernel sum_kernel = {.name = "square_sum"}, scale_kernel = {.name = "scale_each"};

bool lk_clip_takes(const lk_tensor_list *tensors) {
  if (tensors->count == 0) return false;
  const lk_tensor *first = tensors->items[0];
  for (int64_t i = 0; i < tensors->count; i++) {
    const lk_tensor *x = tensors->items[i];
    bool is_alike = x->dtype == first->dtype && x->storage->device == first->storage->device;
    if (!is_alike || x->numel == 0 || !lk_tensor_is_contiguous(x) || lk_tensor_requires_grad(x)) return false;
  }
  return lk_kernel_find(&sum_kernel, first->storage->device, (int)first->dtype) != NULL;
}

static lk_status run(lk_kernel *kernel, const lk_tensor_list *tensors, lk_tensor *scalar) {
  LK_AUTO_FREE lk_dense_values *values = NULL;
  LK_TRY(LK_NEW(values, tensors->count));
  for (int64_t i = 0; i < tensors->count; i++)
    values[i] = (lk_dense_values){lk_tensor_data(tensors->items[i]), tensors->items[i]->numel};
  lk_clip_arguments arguments = {values, tensors->count, (double *)lk_tensor_data(scalar)};
  return lk_kernel_run(kernel, scalar->storage->device, tensors->items[0]->dtype, &arguments);
}

#define REQUIRE_TAKEN(tensors) \
  LK_REQUIRE(lk_clip_takes(tensors), "the tensors must be dense, and alike in device and dtype")

lk_status lk_square_sum(const lk_tensor_list *tensors, lk_tensor **out) {
  REQUIRE_TAKEN(tensors);
  LK_TRY(lk_tensor_new(&(lk_shape){0}, LK_FLOAT64, tensors->items[0]->storage->device, out));
  return run(&sum_kernel, tensors, *out);
}

lk_status lk_scale_each(const lk_tensor_list *tensors, lk_tensor *factor) {
  REQUIRE_TAKEN(tensors);
  LK_TRY(lk_tensor_check_same_device(tensors->items[0], factor));
  LK_REQUIRE(factor->dtype == LK_FLOAT64 && factor->numel == 1 && !lk_tensor_requires_grad(factor),
             "the factor must be one float64 with no history");
  for (int64_t i = 0; i < tensors->count; i++) {
    bool recorded = false;
    LK_TRY(lk_in_place_check(tensors->items[i], &factor, 1, &recorded));
  }
  for (int64_t i = 0; i < tensors->count; i++) tensors->items[i]->storage->version++;
  return run(&scale_kernel, tensors, factor);
}
