#include "capture/precision.h"

#include "capture/capture.h"

#include <string.h>

typedef struct precision_hook {
  bool has_begun;
  lk_precisions first, last;
} precision_hook;

static lk_status close_hook(void *state) {
  ((precision_hook *)state)->last = lk_library_precisions;
  return LK_OK;
}

static lk_fit fit(const void *state) {
  const lk_precisions *first = &((const precision_hook *)state)->first;
  return memcmp(first, &lk_library_precisions, sizeof *first) == 0 ? LK_FITS : LK_UNFIT;
}

static lk_status repeat(void *state) {
  lk_library_precisions = ((const precision_hook *)state)->last;
  return LK_OK;
}

static lk_status note_use(void) {
  static const lk_replay_hook_type type = {sizeof(precision_hook), .close = close_hook, .fit = fit,
                                           .repeat = repeat};
  if (!lk_is_capturing()) return LK_OK;
  precision_hook *hook = NULL;
  LK_TRY(lk_capture_get_hook(&type, &hook));
  if (!hook->has_begun) *hook = (precision_hook){true, .first = lk_library_precisions};
  return LK_OK;
}

lk_status lk_precision_get(lk_library library, lk_precision *out) {
  *out = lk_library_precisions.of[library];
  return note_use();
}

lk_status lk_precision_set(lk_library library, lk_precision precision) {
  LK_TRY(note_use());
  lk_library_precisions.of[library] = precision;
  return LK_OK;
}
