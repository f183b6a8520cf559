/* This transport moves data between the CPU ranks of one host, through the job memory. */
#pragma once

#include "comm/transport.h"

void lk_shm_register(void);

/* Reduces `count` elements of each source, in their order, into `out`, which may be one of them. There is one
 * for each widened dtype; 16-bit floats are rounded only once, at the end. */
typedef void lk_shm_combiner(void *out, const void *const *sources, int source_count, int64_t count,
                             lk_dtype dtype, lk_reduce_op op);
lk_shm_combiner lk_shm_combine_float32, lk_shm_combine_float64, lk_shm_combine_int64;
lk_shm_combiner *lk_shm_combiner_for(lk_dtype dtype);
