/* Ops that are made of other ops share these steps. Each is recorded for backward, as the ops are. */
#pragma once

#include "ops/op.h"

LK_BEGIN_C

/* Converts on the same device. It gives x itself if that has the dtype. */
lk_status lk_cast(lk_tensor *x, lk_dtype dtype, lk_tensor **out);
/* Gives 0 to count - 1, as int64 on the device of `model`. */
lk_status lk_count_up(int64_t count, const lk_tensor *model, lk_tensor **out);
/* Gives `length` neighbouring positions along a dimension. */
lk_status lk_narrow(lk_tensor *x, int64_t dim, int64_t first, int64_t length, lk_tensor **out);
/* Makes an operand of a factor such as `alpha`, which must be whole unless `dtype` is floating-point. */
lk_status lk_coefficient(const char *name, double value, lk_dtype dtype, lk_operand *out);
lk_status lk_check_integers(const char *name, const lk_tensor *x);
/* Checks that every element is from `least` to `most`, for which the host waits. A captured step cannot wait,
 * so there it relies on its warm-up having checked. */
lk_status lk_check_range(const char *name, lk_tensor *x, double least, double most);

/* Writes an op's result over x, which becomes the result. */
lk_status lk_write_back(lk_tensor *x, lk_results *out);

/* Declares an op and its in-place form, which share the body that follows. The body must not save its first
 * argument for backward, since the in-place form overwrites that. */
#define LK_OP_AND_IN_PLACE(name, signature, help)                       \
  static lk_status compute_##name(const lk_value *in, lk_results *out); \
  LK_OP(name, signature, help) { return compute_##name(in, out); }      \
  LK_OP(name##_, signature, help) {                                     \
    LK_TRY(compute_##name(in, out));                                    \
    return lk_write_back(in[0].tensor, out);                            \
  }                                                                     \
  static lk_status compute_##name(const lk_value *in, lk_results *out)

LK_END_C
