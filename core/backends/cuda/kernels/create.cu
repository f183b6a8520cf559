#include "backends/cuda/kernels/launch.cuh"
#include "kernels/create.h"

#include <type_traits>

namespace lk {
namespace {

template <typename T> __global__ void arange_kernel(lk_arange_arguments range) {
  int64_t i = thread_in_grid();
  if (i >= range.count) return;
  T *output = (T *)range.output;
  if constexpr (std::is_integral_v<T>)
    output[i] = range.start.as.integer + i * range.step.as.integer;
  else
    output[i] = (T)(range.start.as.real + (double)i * range.step.as.real);
}

template <typename T> lk_status arange(lk_device *device, const void *arguments) {
  const auto &range = *(const lk_arange_arguments *)arguments;
  return launch(device, arange_kernel<T>, blocks_for(range.count), range);
}
LK_CUDA_NUMERIC_KERNEL("arange", arange);

} // namespace
} // namespace lk
