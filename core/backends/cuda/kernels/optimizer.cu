/* One launch updates many parameters. Their descriptions travel as the kernel's arguments, so nothing is
 * uploaded. */
#include "backends/cuda/kernels/launch.cuh"
#include "optim/optimizer_kernel.h"

namespace lk {
namespace {

constexpr int batch_capacity = 48;
constexpr int64_t block_elements = 8 * block_threads;

struct Batch {
  lk_sgd_settings sgd;
  lk_adam_settings adam;
  const int *braked;
  int count;
  int64_t first_block[batch_capacity];
  lk_update updates[batch_capacity];
};
static_assert(sizeof(Batch) <= 4096, "the limit on a kernel's arguments");

template <typename T> struct Sgd {
  static __device__ void apply(const Batch &batch, const lk_update &update, int64_t i) {
    LK_SGD_UPDATE(batch.sgd, update, i);
  }
};

template <typename T> struct Adam {
  static __device__ void apply(const Batch &batch, const lk_update &update, int64_t i) {
    LK_ADAM_UPDATE(batch.adam, update, i);
  }
};

/* The last update that starts at or before this block. */
__device__ int owner_of(const Batch &batch, int64_t block) {
  int low = 0, high = batch.count;
  while (high - low > 1) {
    int middle = (low + high) / 2;
    (batch.first_block[middle] <= block ? low : high) = middle;
  }
  return low;
}

/* One thread reads the host's memory, so that the many blocks of the step need not. */
__global__ void brake_kernel(lk_cuda_faults faults) {
  if (threadIdx.x == 0 && faults.record->halted) faults.flags->braked = 1;
}

template <typename Rule> __global__ void update_kernel(const __grid_constant__ Batch batch) {
  if (*batch.braked) return;
  int owner = owner_of(batch, blockIdx.x);
  const lk_update update = batch.updates[owner];
  int64_t first = (blockIdx.x - batch.first_block[owner]) * block_elements;
  int64_t end = LK_MIN(first + block_elements, update.count);
  for (int64_t i = first + threadIdx.x; i < end; i += block_threads) Rule::apply(batch, update, i);
}

template <typename Rule> lk_status update_all(lk_device *device, const void *arguments) {
  const auto &step = *(const lk_optimizer_arguments *)arguments;
  lk_cuda_faults faults;
  LK_TRY(lk_cuda_faults_resume(device));
  LK_TRY(lk_cuda_faults_arm(device, &faults));
  LK_TRY(launch(device, brake_kernel, 1, faults));
  for (int64_t done = 0; done < step.count; done += batch_capacity) {
    Batch batch = {step.sgd, step.adam, &faults.flags->braked, (int)LK_MIN(batch_capacity, step.count - done),
                   {},       {}};
    int64_t blocks = 0;
    for (int i = 0; i < batch.count; i++) {
      batch.updates[i] = step.updates[done + i];
      batch.first_block[i] = blocks;
      blocks += LK_CEIL_DIV(batch.updates[i].count, block_elements);
    }
    LK_TRY(launch(device, update_kernel<Rule>, blocks, batch));
  }
  return LK_OK;
}

template <typename T> constexpr lk_kernel_function sgd = update_all<Sgd<T>>;
template <typename T> constexpr lk_kernel_function adam = update_all<Adam<T>>;
LK_CUDA_FLOATING_KERNEL("sgd", sgd);
LK_CUDA_FLOATING_KERNEL("adam", adam);

} // namespace
} // namespace lk
