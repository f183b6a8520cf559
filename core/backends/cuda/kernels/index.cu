/* A thread moves one element. Where an index repeats, scatter keeps any one of the values, and scatter_add
 * sums them in no fixed order. */
#include "backends/cuda/kernels/element.cuh"
#include "backends/cuda/kernels/fault.cuh"
#include "backends/cuda/kernels/launch.cuh"
#include "kernels/index.h"

namespace lk {
namespace {

struct Gather {
  static __device__ void act(char *value, char *entry, int size) { move_element(value, entry, size); }
};

struct Scatter {
  static __device__ void act(char *value, char *entry, int size) { move_element(entry, value, size); }
};

template <typename T> struct ScatterAdd {
  using Word = std::conditional_t<std::is_integral_v<T>, unsigned long long, T>; /* what atomicAdd takes */
  static __device__ void act(char *value, char *entry, int) {
    atomicAdd((Word *)entry, *(const Word *)value);
  }
};

template <typename Action>
__global__ void index_kernel(const __grid_constant__ lk_index_arguments indexing, int element_size,
                             lk_cuda_faults faults) {
  const lk_loop &loop = indexing.loop;
  int64_t position = thread_in_grid();
  if (position >= loop.numel) return;
  int64_t given = *(const int64_t *)locate(loop, 1, position);
  int64_t index = given < 0 && indexing.wraps ? given + indexing.extent : given;
  if (index < 0 || index >= indexing.extent) {
    record_fault(faults, LK_CUDA_BAD_INDEX, given, indexing.extent);
    return;
  }
  Action::act(locate(loop, 0, position), locate(loop, 2, position) + index * indexing.stride, element_size);
}

template <typename Action> lk_status visit(lk_device *device, const void *arguments) {
  const auto &indexing = *(const lk_index_arguments *)arguments;
  lk_cuda_faults faults;
  LK_TRY(lk_cuda_faults_arm(device, &faults));
  int element_size = (int)lk_dtype_size(indexing.loop.operand[0].dtype);
  return launch(device, index_kernel<Action>, blocks_for(indexing.loop.numel), indexing, element_size,
                faults);
}

template <typename> constexpr lk_kernel_function gather = visit<Gather>;
template <typename> constexpr lk_kernel_function scatter = visit<Scatter>;
template <typename T> constexpr lk_kernel_function scatter_add = visit<ScatterAdd<T>>;
LK_CUDA_NUMERIC_KERNEL("gather", gather);
LK_CUDA_NUMERIC_KERNEL("scatter", scatter);
LK_CUDA_NUMERIC_KERNEL("scatter_add", scatter_add);

} // namespace
} // namespace lk
