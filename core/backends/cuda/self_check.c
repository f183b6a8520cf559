#include "backends/cuda/self_check.h"

#include "backends/cuda/context.h"
#include "base/random.h"
#include "capture/capture.h"
#include "job/rank.h"
#include "tensor/copy.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

_Static_assert(LK_MAX_DEVICES <= 64, "a check has a bit for each device");

/* The tolerance allows for a few roundings to bfloat16. A misread layout is wrong by the whole value. */
static const double tolerance = 0.02;

static bool in_trial, trial_was_declined;

void lk_cuda_note_declined(const lk_device *device, lk_cuda_library library, const char *format, ...) {
  static bool has_warned[LK_CUDA_DNN + 1];
  trial_was_declined = true;
  if (in_trial || has_warned[library]) return;
  has_warned[library] = true;
  char call[256];
  va_list values;
  va_start(values, format);
  vsnprintf(call, sizeof call, format, values);
  va_end(values);
  fprintf(stderr,
          "warning: %s declined %s on %s (rank %d). Using a plain kernel instead, which is much slower. "
          "Further such calls get no warning\n",
          library == LK_CUDA_BLAS ? "cuBLASLt" : "cuDNN", call, device->name, lk_job_rank());
}

static lk_status run_trial(lk_device *device, const lk_cuda_self_check *check, double *error) {
  LK_TRY(lk_capture_interrupt("a fast path checked itself on first use"));
  lk_cuda_context *context = lk_cuda_context_of(device);
  bool withheld = context->withholds_faults;
  context->withholds_faults = true; /* they are for the script's own next wait */
  in_trial = true;
  trial_was_declined = false;
  lk_status status = check->trial(device, check->variant, error);
  in_trial = false;
  context->withholds_faults = withheld;
  return status;
}

lk_status lk_cuda_trusts(lk_device *device, lk_cuda_self_check *check, bool *trusted) {
  uint64_t bit = UINT64_C(1) << device->index;
  if (!(check->tried & bit)) {
    double error = 0;
    LK_TRY(run_trial(device, check, &error));
    check->tried |= bit;
    char reason[64] = "since the library declined the sample";
    if (!trial_was_declined) snprintf(reason, sizeof reason, "with a relative error of %.2g", error);
    if (error <= tolerance && !trial_was_declined)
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
