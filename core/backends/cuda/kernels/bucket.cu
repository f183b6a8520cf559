/* This kernel follows kernels/bucket.h. */
#include "backends/cuda/kernels/launch.cuh"
#include "backends/cuda/kernels/pack.cuh"
#include "kernels/bucket.h"

namespace lk {
namespace {

template <typename T>
__global__ void scale_bucket_kernel(T *data, int64_t count, T factor, T headroom, uint32_t *found) {
  int64_t first = thread_in_grid() * Pack<T>::lanes;
  if (first >= count) return;
  Elements<T> elements(data);
  Pack<T> pack = elements.load(first, count);
  /* Zero times a NaN or an infinity is a NaN, and times anything else is zero. */
  T probe = sum_of_lanes<T>([&](int lane) { return pack.lane[lane] * headroom * 0; });
  if (found && probe != 0) *found = 1;
  elements.store(first, count, pack_of<T>([&](int lane) { return pack.lane[lane] * factor; }));
}

template <typename T> lk_status scale_bucket(lk_device *device, const void *arguments) {
  const auto &job = *(const lk_scale_bucket_arguments *)arguments;
  return launch(device, scale_bucket_kernel<T>, blocks_for(LK_CEIL_DIV(job.count, Pack<T>::lanes)),
                (T *)job.data, job.count, (T)job.factor, (T)(1 << job.margin), job.found);
}
LK_CUDA_FLOATING_KERNEL("scale_bucket", scale_bucket);

} // namespace
} // namespace lk
