#include "backends/cuda/kernels/map.cuh"

namespace lk {
namespace {

struct Identity {
  static constexpr int arity = 1;
  template <typename T> static __device__ T apply(T value) { return value; }
};

__global__ void move_kernel(const __grid_constant__ lk_loop loop, int element_size) {
  int64_t position = thread_in_grid();
  if (position < loop.numel) move_element(locate(loop, 0, position), locate(loop, 1, position), element_size);
}

__global__ void move_runs_kernel(const __grid_constant__ lk_loop runs) {
  using Run = Pack<uint32_t>;
  int64_t position = thread_in_grid();
  if (position < runs.numel) *(Run *)locate(runs, 0, position) = *(const Run *)locate(runs, 1, position);
}

/* Dense rows, such as the heads of attention, move 128 bits at a time. */
lk_status move_strided(lk_device *device, const lk_loop &loop, int64_t element_size) {
  int64_t run = pack_alignment / element_size;
  if (loop.size[0] % run != 0 || !has_aligned_runs(loop, 0, run) || !has_aligned_runs(loop, 1, run))
    return launch(device, move_kernel, blocks_for(loop.numel), loop, (int)element_size);
  return launch(device, move_runs_kernel, blocks_for(loop.numel / run), in_runs_of(run, loop));
}

template <typename T> lk_status copy(lk_device *device, const void *arguments) {
  const lk_loop &loop = *(const lk_loop *)arguments;
  const lk_loop_operand &to = loop.operand[0], &from = loop.operand[1];
  if (!from.data || from.dtype != to.dtype) return Map<Identity>::run<T>(device, arguments);

  int64_t size = lk_dtype_size(to.dtype);
  if (!is_contiguous(loop, 0) || !is_contiguous(loop, 1)) return move_strided(device, loop, size);
  if (to.data == from.data) return LK_OK;
  LK_TRY(lk_cuda_select(device));
  return LK_CUDA_CALL(device, cudaMemcpyAsync, to.data, from.data, (size_t)(loop.numel * size),
                      cudaMemcpyDeviceToDevice, lk_cuda_compute_stream(device));
}
LK_CUDA_NUMERIC_KERNEL("copy", copy);

} // namespace
} // namespace lk
