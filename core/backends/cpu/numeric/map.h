/* For an element-wise kernel, a formula is compiled as one dense loop over T; an operand that is strided,
 * broadcast or of another dtype passes through a small buffer on its way in or out. */
#pragma once

#include "backends/cpu/element.h"
#include "tensor/loop.h"

#ifdef LK_ELEMENT_FLOAT32
#define lk_cpu_map lk_cpu_map_float32
#elif defined(LK_ELEMENT_FLOAT64)
#define lk_cpu_map lk_cpu_map_float64
#else
#define lk_cpu_map lk_cpu_map_int64
#endif

/* `out` may be one of the inputs. */
typedef void (*lk_cpu_dense_loop)(T *out, const T *const *in, int64_t count);

lk_status lk_cpu_map(const lk_loop *loop, lk_cpu_dense_loop dense);
