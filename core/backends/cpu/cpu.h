/* The CPU back end runs each kernel at once, on the calling thread and its OpenMP team, so the host never has
 * to wait for it. Files in floating/ are compiled for float32 and float64, and those in numeric/ for int64
 * too. T is the element type (element.h).
 *
 * A loop's cost estimates its work in element-wise operations, and decides how many threads share it. A range
 * is one thread's share. Results must not depend on where the ranges are cut. */
#pragma once

#include "base/threads.h"
#include "device/kernel.h"
#include "tensor/dtype.h"

#include <omp.h>

void lk_cpu_register(void);

/* Compiles a loop for several instruction sets, to be chosen when the library loads. None of them fuses a
 * multiply with an add, so plain arithmetic gives the same bits on every machine. */
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define LK_VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define LK_VECTORISED
#endif

/* Runs body(context, first, end) over ranges that cover [0, count): one for each thread if `cost`, in units
 * of about one element-wise operation, repays waking them. Results must not depend on where the ranges are
 * cut. */
typedef void (*lk_cpu_range)(const void *context, int64_t first, int64_t end);
void lk_cpu_parallel(int64_t count, int64_t cost, lk_cpu_range body, const void *context);
/* Returns how many threads a loop of this cost would use, if it had enough items. */
int lk_cpu_threads_for(int64_t cost);
