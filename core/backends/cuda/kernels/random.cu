/* A thread draws one block of the stream, and makes all of that block's elements. */
#include "backends/cuda/kernels/random.cuh"

#include "backends/cuda/kernels/launch.cuh"
#include "kernels/random.h"

namespace lk {
namespace {

template <typename T> struct Uniform {
  static constexpr int per_block = 2;
  static __device__ T draw(const lk_random_arguments &random, lk_random_block block, int half) {
    uint64_t bits = lk_random_half(block, half);
    return (T)random.shift + (T)random.scale * LK_RANDOM_UNIFORM(bits, random.precision);
  }
};

template <typename T> struct Normal {
  static constexpr int per_block = 2;
  static __device__ T draw(const lk_random_arguments &random, lk_random_block block, int half) {
    uint64_t bits = lk_random_half(block, half);
    return (T)random.shift + (T)random.scale * LK_RANDOM_NORMAL(bits);
  }
};

struct Integers {
  static constexpr int per_block = 2;
  static __device__ int64_t draw(const lk_random_arguments &random, lk_random_block block, int half) {
    return LK_RANDOM_INTEGER(lk_random_half(block, half), random.low, random.span);
  }
};

struct KeepMask {
  static constexpr int per_block = 4;
  static __device__ uint8_t draw(const lk_random_arguments &random, lk_random_block block, int word) {
    return LK_RANDOM_KEEPS(block.word[word], random.threshold);
  }
};

template <typename Distribution>
__global__ void random_kernel(lk_random_arguments random, RandomStream stream) {
  int64_t first = thread_in_grid() * Distribution::per_block;
  if (first >= random.count) return;
  lk_random_block block = lk_random_block_at(stream.resolve(), (uint64_t)thread_in_grid());
#pragma unroll
  for (int i = 0; i < Distribution::per_block; i++) {
    auto value = Distribution::draw(random, block, i);
    if (first + i < random.count) ((decltype(value) *)random.output)[first + i] = value;
  }
}

template <typename Distribution> lk_status generate(lk_device *device, const void *arguments) {
  const auto &random = *(const lk_random_arguments *)arguments;
  int64_t threads = LK_CEIL_DIV(random.count, Distribution::per_block);
  RandomStream stream;
  LK_TRY(random_stream(random.stream, &stream));
  return launch(device, random_kernel<Distribution>, blocks_for(threads), random, stream);
}

LK_KERNEL("uniform", LK_FLOAT32, generate<Uniform<float>>);
LK_KERNEL("uniform", LK_FLOAT64, generate<Uniform<double>>);
LK_KERNEL("normal", LK_FLOAT32, generate<Normal<float>>);
LK_KERNEL("normal", LK_FLOAT64, generate<Normal<double>>);
LK_KERNEL("integers", LK_INT64, generate<Integers>);
LK_KERNEL("keep_mask", LK_BOOL, generate<KeepMask>);

} // namespace
} // namespace lk
