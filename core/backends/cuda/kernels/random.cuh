/* This is a kernel's place in the random stream. A graph freezes its arguments, so there the place is counted
 * from a base in device memory, which each replay sets. */
#pragma once

#include "capture/capture.h"

namespace lk {

struct RandomStream {
  lk_random own;
  const lk_random *base; /* NULL outside a graph */

  __device__ lk_random resolve() const {
    return base ? lk_random{base->seed, base->position + own.position} : own;
  }
};

inline lk_status random_stream(lk_random taken, RandomStream *out) {
  *out = {taken, nullptr};
  return lk_is_capturing() ? lk_capture_rebase_random(&out->own, &out->base) : LK_OK;
}

} // namespace lk
