/* These ops make new tensors, with fixed or random contents. */
#pragma once

#include "ops/op.h"

LK_BEGIN_C

lk_status lk_full(const lk_shape *shape, lk_scalar value, lk_dtype dtype, lk_device *device, lk_tensor **out);
/* Counts from `start`, up to but not including `end`. */
lk_status lk_arange(lk_scalar start, lk_scalar end, lk_scalar step, lk_dtype dtype, lk_device *device,
                    lk_tensor **out);
/* Gives `count` evenly spaced values, both ends included. */
lk_status lk_linspace(double start, double stop, int64_t count, lk_dtype dtype, lk_device *device,
                      lk_tensor **out);
/* Reads an argument of the type `number|tensor`, where the tensor must have one element. */
lk_status lk_number_read(const lk_value *value, double *out);

/* These are the last three parameters of every op that makes a tensor. */
#define LK_CREATION_OPTIONS ", *, dtype? dtype, device? device, bool requires_grad = false -> tensor"
/* An op that fills it at random has a fourth. */
#define LK_RANDOM_CREATION_OPTIONS \
  ", *, dtype? dtype, device? device, bool requires_grad = false, generator? generator -> tensor"
/* Makes an unfilled tensor with the dtype and device of those options, and the given defaults. */
lk_status lk_creation_begin(const lk_value options[3], const lk_shape *shape, lk_dtype dtype,
                            lk_device *device, lk_results *out);
lk_status lk_creation_begin_like(const lk_value options[3], const lk_tensor *model, lk_results *out);

/* Checks a number that goes into a tensor whose dtype nobody chose. It refuses an integer that float32 would
 * round, a finite number that would overflow, and a number among booleans. */
lk_status lk_check_default_dtype(lk_scalar value, lk_dtype dtype);

LK_END_C
