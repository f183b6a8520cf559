#include "tensor/rounded.h"

#include "tensor/copy.h"

bool lk_rounded_is_allowed(const lk_tensor *parameter) {
  const lk_storage *storage = parameter->storage;
  return storage->rounded_policy == LK_ROUNDED_KEPT && parameter->dtype == LK_FLOAT32 &&
         !storage->device->table->host_memory && storage->block && parameter->numel > 0 &&
         storage->bytes == lk_tensor_bytes(parameter) && lk_tensor_is_contiguous(parameter);
}

lk_storage *lk_rounded_current(const lk_storage *weights) {
  return weights->rounded_version == weights->version ? weights->rounded : NULL;
}

void lk_rounded_set(lk_storage *weights, lk_storage *copy) {
  if (weights->rounded_policy != LK_ROUNDED_KEPT) copy = NULL;
  if (copy) copy->references++;
  lk_storage_release(weights->rounded);
  weights->rounded = copy;
  weights->rounded_version = weights->version;
}

void lk_rounded_set_policy(lk_storage *weights, lk_rounded_policy policy) {
  if (weights->rounded_policy != LK_ROUNDED_NEVER) weights->rounded_policy = policy;
  if (policy != LK_ROUNDED_KEPT) lk_rounded_set(weights, NULL);
}

lk_status lk_rounded_fill(lk_storage *weights, lk_storage *copy) {
  lk_layout flat = lk_layout_contiguous(&(lk_shape){1, {(int64_t)(weights->bytes / sizeof(float))}});
  LK_AUTO lk_tensor *from = NULL;
  LK_AUTO lk_tensor *to = NULL;
  LK_TRY(lk_tensor_on(weights, LK_FLOAT32, &flat, &from));
  LK_TRY(lk_tensor_on(copy, LK_BFLOAT16, &flat, &to));
  return lk_tensor_copy(to, from);
}
