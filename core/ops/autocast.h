/* Autocast gives mixed precision. Inside its scope, an op's floating-point arguments are converted before it
 * sees them, with gradients converted back. The ops' C functions never convert, so neither does any
 * backward. */
#pragma once

#include "ops/op.h"

LK_BEGIN_C

/* A scope of this key switches autocast on with the value 1, and off with 0. */
extern const char lk_autocast_scope_key;
bool lk_autocast_is_enabled(void);

/* A few ops on the float32 list are given their first argument as it is, because their kernels can widen it
 * as they read. This returns the dtype that such an argument stands for. */
lk_dtype lk_autocast_widened(lk_dtype dtype);

/* Calls a declared op, as autocast would have it if that is on. */
lk_status lk_autocast_call(const lk_op *op, const lk_signature *signature, const lk_value *in,
                           lk_results *out);

LK_END_C
