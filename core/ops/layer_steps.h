/* These are the steps that the composed functions of layers share. */
#pragma once

#include "ops/copy.h"
#include "ops/elementwise.h"
#include "ops/op.h"
#include "tensor/layout.h"

/* Gives x in the dtype that its arithmetic runs in, so that a 16-bit result is rounded only once. Integers
 * become float32. */
static inline lk_status lk_to_wide(lk_tensor *x, lk_tensor **out) {
  return lk_to(x, x->dtype == LK_FLOAT64 ? LK_FLOAT64 : LK_FLOAT32, x->storage->device, out);
}

static inline lk_status lk_to_dtype(lk_tensor *x, lk_dtype dtype, lk_tensor **out) {
  return lk_to(x, dtype, x->storage->device, out);
}

/* Replaces the tensor `x` with a formula of it and further operands, as in LK_UPDATE(mul, y, LK_REAL(2)). */
#define LK_UPDATE(name, x, ...) LK_APPLY(name, &(x), LK_TENSOR(x) __VA_OPT__(, ) __VA_ARGS__)

/* Reads one number, or one for each of `count` dimensions, each from `least` to INT32_MAX. `out` keeps its
 * values if the argument was left out. */
static inline lk_status lk_extents_read(const char *name, const lk_value *value, int count, int64_t least,
                                        int64_t *out) {
  if (!value->given) return LK_OK;
  LK_REQUIRE(value->sizes.count == 1 || value->sizes.count == count,
             "%s must be one number, or a list of %d, got %lld numbers", name, count,
             (long long)value->sizes.count);
  for (int i = 0; i < count; i++) {
    out[i] = value->sizes.size[value->sizes.count == 1 ? 0 : i];
    LK_REQUIRE(out[i] >= least && out[i] <= INT32_MAX, "%s must be from %lld to %d, got %lld", name,
               (long long)least, INT32_MAX, (long long)out[i]);
  }
  return LK_OK;
}

/* Accepts [batch, channels, ...] with from 1 to 3 further dimensions, or the same with no
 * batch. */
static inline lk_status lk_channels_check(const lk_tensor *x, int extents) {
  static const char *const names[] = {"length", "height, width", "depth, height, width"};
  const lk_shape *shape = &x->layout.shape;
  LK_REQUIRE(shape->ndim == extents + 1 || shape->ndim == extents + 2,
             "expected shape [batch, channels, %s] or [channels, %s], got %s", names[extents - 1],
             names[extents - 1], LK_SHAPE_TEXT(shape));
  return LK_OK;
}
