/* One launch covers many tensors, whose descriptions travel as the kernel's arguments. A block takes a chunk
 * of one. */
#include "backends/cuda/kernels/rows.cuh"
#include "kernels/clip.h"

namespace lk {
namespace {

constexpr int batch_capacity = 160;
constexpr int64_t chunk_elements = 32 * block_threads;

struct Batch {
  lk_dtype dtype;
  int count;
  int64_t first_block[batch_capacity];
  lk_dense_values tensors[batch_capacity];
};
static_assert(sizeof(Batch) + sizeof(double *) <= 4096, "the limit on a kernel's arguments");

template <typename T> struct Chunk {
  Elements<T> elements;
  int64_t count;

  static __device__ Chunk of_block(const Batch &batch) {
    int owner = last_at_most(batch.first_block, batch.count, blockIdx.x);
    int64_t first = (blockIdx.x - batch.first_block[owner]) * chunk_elements;
    const lk_dense_values &tensor = batch.tensors[owner];
    return {Elements<T>(tensor.data, batch.dtype) + first, LK_MIN(chunk_elements, tensor.count - first)};
  }
};

/* Calls run(batch, blocks before it, its blocks) for each batch. */
template <typename Run> lk_status each_batch(const lk_clip_arguments &p, lk_dtype dtype, Run run) {
  for (int64_t done = 0, before = 0; done < p.count; done += batch_capacity) {
    Batch batch = {dtype, (int)LK_MIN(batch_capacity, p.count - done), {}, {}};
    int64_t blocks = 0;
    for (int i = 0; i < batch.count; i++) {
      batch.tensors[i] = p.tensors[done + i];
      batch.first_block[i] = blocks;
      blocks += LK_CEIL_DIV(batch.tensors[i].count, chunk_elements);
    }
    LK_TRY(run(batch, before, blocks));
    before += blocks;
  }
  return LK_OK;
}

template <typename T> __global__ void squares_kernel(const __grid_constant__ Batch batch, double *partials) {
  Teams block = {block_threads, 1};
  auto chunk = Chunk<T>::of_block(batch);
  double sum = 0;
  each_pack<T>(block, chunk.count, [&](int64_t first) {
    Pack<T> x = chunk.elements.load(first, chunk.count);
    sum += sum_of_lanes<T>([&](int lane) { return x.lane[lane] * x.lane[lane]; });
  });
  sum = block.sum(sum);
  if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

__global__ void total_kernel(const double *partials, int64_t count, double *total) {
  double sum = 0;
  for (int64_t i = threadIdx.x; i < count; i += block_threads) sum += partials[i];
  sum = Teams{block_threads, 1}.sum(sum);
  if (threadIdx.x == 0) *total = sum;
}

template <typename T> lk_status square_sum(lk_device *device, lk_dtype dtype, const void *arguments) {
  constexpr int64_t most_chunks = LK_CUDA_WORKSPACE_BYTES / sizeof(double);
  const auto &p = *(const lk_clip_arguments *)arguments;
  auto *partials = (double *)lk_cuda_context_of(device)->workspace;
  int64_t chunks = 0;
  LK_TRY(each_batch(p, dtype, [&](const Batch &batch, int64_t before, int64_t blocks) {
    chunks = before + blocks;
    LK_REQUIRE(chunks <= most_chunks, "a GPU takes the norm of at most %lld elements at once",
               (long long)(most_chunks * chunk_elements));
    return launch(device, squares_kernel<T>, blocks, batch, partials + before);
  }));
  return launch(device, total_kernel, 1, partials, chunks, p.scalar);
}
LK_CUDA_PACKED_KERNEL("square_sum", square_sum);

template <typename T>
__global__ void scale_kernel(const __grid_constant__ Batch batch, const double *scalar) {
  T factor = (T)*scalar;
  if (factor == 1) return; /* as it is in most steps */
  auto chunk = Chunk<T>::of_block(batch);
  each_pack<T>(Teams{block_threads, 1}, chunk.count, [&](int64_t first) {
    chunk.elements.store(first, chunk.count,
                         chunk.elements.load(first, chunk.count) * pack_of<T>([&](int) { return factor; }));
  });
}

template <typename T> lk_status scale_each(lk_device *device, lk_dtype dtype, const void *arguments) {
  const auto &p = *(const lk_clip_arguments *)arguments;
  return each_batch(p, dtype, [&](const Batch &batch, int64_t, int64_t blocks) {
    return launch(device, scale_kernel<T>, blocks, batch, p.scalar);
  });
}
LK_CUDA_PACKED_KERNEL("scale_each", scale_each);

} // namespace
} // namespace lk
