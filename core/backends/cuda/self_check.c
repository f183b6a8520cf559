#include "backends/cuda/self_check.h"

#include "backends/cuda/context.h"
#include "base/random.h"
#include "capture/capture.h"
#include "job/rank.h"
#include "tensor/copy.h"

#include <math.h>
#include <stdio.h>

_Static_assert(LK_MAX_DEVICES <= 64, "a check has a bit for each device");

/* The tolerance allows for a few roundings to bfloat16. A misread layout is wrong by the whole value. */
static const double tolerance = 0.02;

static bool in_trial, trial_was_declined;

bool lk_cuda_is_in_trial(void) { return in_trial; }

void lk_cuda_fail_trial(void) { trial_was_declined = true; }

/* One trial may run inside another, as when a declined sample is offered again in float32. */
static lk_status run_trial(lk_device *device, const lk_cuda_self_check *check, double *error,
                           bool *declined) {
  LK_TRY(lk_capture_interrupt("a fast path checked itself on first use"));
  lk_cuda_context *context = lk_cuda_context_of(device);
  bool withheld = context->withholds_faults, was_in_trial = in_trial, was_declined = trial_was_declined;
  context->withholds_faults = true; /* they are for the script's own next wait */
  in_trial = true;
  trial_was_declined = false;
  lk_status status = check->trial(device, check->variant, error);
  *declined = trial_was_declined;
  in_trial = was_in_trial;
  trial_was_declined = was_declined;
  context->withholds_faults = withheld;
  return status;
}

lk_status lk_cuda_trusts(lk_device *device, lk_cuda_self_check *check, bool *trusted) {
  uint64_t bit = UINT64_C(1) << device->index;
  if (!(check->tried & bit)) {
    double error = 0;
    bool declined = false;
    LK_TRY(run_trial(device, check, &error, &declined));
    check->tried |= bit;
    char reason[64] = "since the library declined the sample";
    if (!declined) snprintf(reason, sizeof reason, "with a relative error of %.2g", error);
    if (error <= tolerance && !declined)
      check->passed |= bit;
    else
      fprintf(stderr,
              "warning: %s failed its self-check on %s (rank %d), %s. Using %s instead, which is slower\n",
              check->fast, device->name, lk_job_rank(), reason, check->plain);
  }
  *trusted = check->passed & bit;
  return LK_OK;
}

lk_status lk_cuda_sample(const lk_shape *shape, lk_dtype dtype, lk_device *device, int seed,
                         lk_tensor **out) {
  LK_AUTO lk_tensor *values = NULL;
  LK_TRY(lk_tensor_new(shape, LK_FLOAT32, lk_device_cpu(), &values));
  for (int64_t i = 0; i < values->numel; i++) {
    uint32_t bits = lk_random_block_at((lk_random){.seed = (uint64_t)seed}, (uint64_t)i).word[0];
    ((float *)lk_tensor_data(values))[i] = (float)(bits % 17) / 4 - 2;
  }
  return lk_tensor_duplicate(values, dtype, device, out);
}

lk_status lk_cuda_compare(lk_tensor *plain, lk_tensor *fast, double *error) {
  LK_AUTO lk_tensor *expected = NULL;
  LK_AUTO lk_tensor *actual = NULL;
  LK_TRY(lk_tensor_duplicate(plain, LK_FLOAT64, lk_device_cpu(), &expected));
  LK_TRY(lk_tensor_duplicate(fast, LK_FLOAT64, lk_device_cpu(), &actual));
  const double *a = lk_tensor_data(expected), *b = lk_tensor_data(actual);
  double greatest = 0, difference = 0;
  for (int64_t i = 0; i < expected->numel; i++) {
    greatest = fmax(greatest, fabs(a[i]));
    difference = isnan(a[i] - b[i]) ? INFINITY : fmax(difference, fabs(a[i] - b[i]));
  }
  *error = fmax(*error, difference / greatest);
  return LK_OK;
}
