/* A loss has a few terms, so one thread does the work. */
#include "backends/cuda/kernels/launch.cuh"
#include "kernels/means.h"

namespace lk {
namespace {

__global__ void record_kernel(lk_means_record_arguments p) {
  if (threadIdx.x == 0) lk_means_record(&p);
}

__global__ void check_kernel(lk_means_check_arguments p) {
  if (threadIdx.x == 0) lk_means_check(&p);
}

lk_status record(lk_device *device, const void *arguments) {
  return launch(device, record_kernel, 1, *(const lk_means_record_arguments *)arguments);
}
LK_KERNEL("means_record", LK_FLOAT64, record);

lk_status check(lk_device *device, const void *arguments) {
  return launch(device, check_kernel, 1, *(const lk_means_check_arguments *)arguments);
}
LK_KERNEL("means_check", LK_FLOAT64, check);

} // namespace
} // namespace lk
