#include "backends/cuda/fallback.h"

#include "backends/cuda/self_check.h"
#include "job/rank.h"

#include <stdarg.h>
#include <stdio.h>

void lk_cuda_note_fallback(const lk_device *device, lk_library library, const char *refusal, const char *form,
                           const char *format, ...) {
  static bool has_warned[LK_LIBRARY_COUNT][2];
  if (lk_cuda_is_in_trial()) {
    if (!form) lk_cuda_fail_trial();
    return;
  }
  lk_fallbacks *counts = &lk_library_fallbacks[library];
  ++*(form ? &counts->retried : &counts->plain);
  if (has_warned[library][!form]) return;
  has_warned[library][!form] = true;
  char call[256];
  va_list values;
  va_start(values, format);
  vsnprintf(call, sizeof call, format, values);
  va_end(values);
  fprintf(stderr,
          "warning: %s declined %s on %s (rank %d): %s. %s %s, which is %s. Further such calls get no "
          "warning, and lk.fallback_stats() counts them\n",
          library == LK_LIBRARY_BLAS ? "cuBLASLt" : "cuDNN", call, device->name, lk_job_rank(), refusal,
          form ? "It took the call" : "Using a plain kernel", form ? form : "instead",
          form ? "slower" : "much slower");
}

lk_status lk_cuda_borrow(lk_device *device, const void *data, lk_dtype dtype, lk_layout layout,
                         lk_tensor **out) {
  lk_storage *storage = NULL;
  size_t bytes = (size_t)(lk_layout_span(&layout) * lk_dtype_size(dtype));
  LK_TRY(lk_storage_wrap(device, (void *)data, bytes, (lk_memory_owner){0}, &storage));
  lk_status status = lk_tensor_on(storage, dtype, &layout, out);
  lk_storage_release(storage);
  return status;
}
