/* One launch updates many parameters. Their descriptions travel as the kernel's arguments, so nothing is
 * uploaded, except for a recorded step, whose numbers change while its arguments cannot. */
#include "backends/cuda/kernels/launch.cuh"
#include "backends/cuda/kernels/pack.cuh"
#include "optim/optimizer_kernel.h"

namespace lk {
namespace {

constexpr int batch_capacity = 48;
constexpr int64_t block_elements = 8 * block_threads;

/* Nothing here is bfloat16, so a pack is one instruction's worth. */
template <typename T> using ShortPack = Pack<T, pack_alignment / sizeof(T)>;

struct Batch {
  lk_optimizer_arguments step;
  int64_t first_update; /* among the step's */
  const int *braked;
  int count;
  int64_t first_block[batch_capacity];
  lk_update updates[batch_capacity];
};
static_assert(sizeof(Batch) <= 4096, "the limit on a kernel's arguments");

template <typename T, int count> struct Sgd {
  static constexpr int moments = count;
  static __device__ void apply(const lk_optimizer_arguments &step, const lk_update &update, int64_t i) {
    LK_SGD_UPDATE(step.sgd, update, i);
  }
};

template <typename T> struct Adam {
  static constexpr int moments = 2;
  static __device__ void apply(const lk_optimizer_arguments &step, const lk_update &update, int64_t i) {
    LK_ADAM_UPDATE(step.adam, update, i);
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

/* A parameter may be a view, and a hook's bucket packs its gradients. */
__device__ bool is_aligned(const lk_update &update) {
  uintptr_t bits = (uintptr_t)update.parameter | (uintptr_t)update.grad | (uintptr_t)update.moment[0] |
                   (uintptr_t)update.moment[1];
  return bits % pack_alignment == 0;
}

/* Applies the rule to copies in registers. */
template <typename T, typename Rule>
__device__ void update_pack(const lk_optimizer_arguments &step, const lk_update &update, int64_t first) {
  auto at = [first](const void *data) { return (ShortPack<T> *)((T *)data + first); };
  ShortPack<T> weights = *at(update.parameter), grad = *at(update.grad), mean, square;
  if constexpr (Rule::moments > 0) mean = *at(update.moment[0]);
  if constexpr (Rule::moments > 1) square = *at(update.moment[1]);
  lk_update copies = update;
  copies.parameter = weights.lane;
  copies.grad = grad.lane;
  copies.moment[0] = Rule::moments > 0 ? mean.lane : nullptr;
  copies.moment[1] = Rule::moments > 1 ? square.lane : nullptr;
#pragma unroll
  for (int lane = 0; lane < ShortPack<T>::lanes; lane++) Rule::apply(step, copies, lane);
  *at(update.parameter) = weights;
  if constexpr (Rule::moments > 0) *at(update.moment[0]) = mean;
  if constexpr (Rule::moments > 1) *at(update.moment[1]) = square;
}

/* One thread reads the host's memory, so that the many blocks of the step need not. */
__global__ void brake_kernel(lk_cuda_faults faults) {
  if (threadIdx.x == 0 && faults.record->halted) faults.flags->braked = 1;
}

template <typename T, typename Rule> __global__ void update_kernel(const __grid_constant__ Batch batch) {
  if (*batch.braked) return;
  int owner = owner_of(batch, blockIdx.x);
  const lk_optimizer_arguments *recorded = batch.step.recorded;
  const lk_optimizer_arguments step = recorded ? *recorded : batch.step;
  const lk_update update =
      recorded ? ((const lk_update *)(recorded + 1))[batch.first_update + owner] : batch.updates[owner];

  constexpr int lanes = ShortPack<T>::lanes;
  int64_t first = (blockIdx.x - batch.first_block[owner]) * block_elements;
  int64_t end = LK_MIN(first + block_elements, update.count);
  int64_t packed_end = is_aligned(update) ? end - end % lanes : first;
  for (int64_t i = first + threadIdx.x * lanes; i < packed_end; i += block_threads * lanes)
    update_pack<T, Rule>(step, update, i);
  for (int64_t i = packed_end + threadIdx.x; i < end; i += block_threads) Rule::apply(step, update, i);
}

template <typename T, typename Rule> lk_status update_all(lk_device *device, const void *arguments) {
  const auto &step = *(const lk_optimizer_arguments *)arguments;
  lk_cuda_faults faults;
  LK_TRY(lk_cuda_faults_resume(device));
  LK_TRY(lk_cuda_faults_arm(device, &faults));
  LK_TRY(launch(device, brake_kernel, 1, faults));
  for (int64_t done = 0; done < step.count; done += batch_capacity) {
    Batch batch = {step, done, &faults.flags->braked, (int)LK_MIN(batch_capacity, step.count - done), {}, {}};
    int64_t blocks = 0;
    for (int i = 0; i < batch.count; i++) {
      batch.updates[i] = step.updates[done + i];
      batch.first_block[i] = blocks;
      blocks += LK_CEIL_DIV(batch.updates[i].count, block_elements);
    }
    LK_TRY(launch(device, update_kernel<T, Rule>, blocks, batch));
  }
  return LK_OK;
}

template <typename T> lk_status sgd(lk_device *device, const void *arguments) {
  bool has_momentum = ((const lk_optimizer_arguments *)arguments)->sgd.momentum != 0;
  return (has_momentum ? update_all<T, Sgd<T, 1>> : update_all<T, Sgd<T, 0>>)(device, arguments);
}
LK_CUDA_FLOATING_KERNEL("sgd", sgd);

template <typename T> constexpr lk_kernel_function adam = update_all<T, Adam<T>>;
LK_CUDA_FLOATING_KERNEL("adam", adam);

} // namespace
} // namespace lk
