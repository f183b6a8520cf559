/* Tensor cores and NVIDIA's libraries are known to the tests only through stand-ins. So before a device first
 * uses such a fast path, it tries the path on a small sample against a plain one. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

typedef struct lk_cuda_self_check {
  const char *fast, *plain; /* for the warning */
  /* Runs both paths, and passes each pair of results to lk_cuda_compare. */
  lk_status (*trial)(lk_device *device, int variant, double *error);
  int variant;
  uint64_t tried, passed; /* a bit for each device */
} lk_cuda_self_check;

/* Decides whether to take the fast path. The first call for a device waits for it, and warns on stderr if the
 * paths disagree. If the trial cannot run, that is an error, and the next call tries again. */
lk_status lk_cuda_trusts(lk_device *device, lk_cuda_self_check *check, bool *trusted);

bool lk_cuda_is_in_trial(void);
/* Call this when a trial's fast path has ended in the plain kernel, which would be compared with itself. */
void lk_cuda_fail_trial(void);

/* Makes numbers from -2 to 2 that every floating-point dtype holds exactly. The script's generator is not
 * used. */
lk_status lk_cuda_sample(const lk_shape *shape, lk_dtype dtype, lk_device *device, int seed, lk_tensor **out);
/* Raises `error` to the greatest difference, as a share of the greatest plain value. */
lk_status lk_cuda_compare(lk_tensor *plain, lk_tensor *fast, double *error);

LK_END_C
