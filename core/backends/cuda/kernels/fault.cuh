/* This is the kernels' side of backends/cuda/fault.h. */
#pragma once

#include "backends/cuda/fault.h"

namespace lk {

__device__ inline void record_fault(const lk_cuda_faults &faults, lk_cuda_fault_kind kind, int64_t value,
                                    int64_t extent) {
  if (atomicExch(&faults.flags->claimed, 1) != 0) return;
  faults.record->value = value;
  faults.record->extent = extent;
  __threadfence_system();
  faults.record->kind = kind;
}

} // namespace lk
