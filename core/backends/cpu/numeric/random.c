#include "kernels/random.h"
#include "backends/cpu/element.h"

/* Bits are drawn for a batch of blocks and then shaped, so that both loops are vectorised. */
enum { BLOCKS = 128 };

typedef struct batch {
  int64_t first, count; /* elements */
  union {
    uint32_t words[4 * BLOCKS];
    uint64_t halves[2 * BLOCKS];
  };
} batch;

LK_VECTORISED static void draw(const lk_random_arguments *random, int per_block, int64_t index, batch *out) {
  out->first = index * BLOCKS * per_block;
  out->count = LK_MIN((int64_t)BLOCKS * per_block, random->count - out->first);
  int64_t blocks = LK_CEIL_DIV(out->count, per_block);
  lk_random stream = random->stream;
  for (int64_t i = 0; i < blocks; i++) {
    lk_random_block block = lk_random_block_at(stream, (uint64_t)(index * BLOCKS + i));
    for (int word = 0; word < 4; word++) out->words[4 * i + word] = block.word[word];
  }
}

#define RANDOM_KERNEL(name, dtype, type, per_block, value)                                                   \
  LK_VECTORISED static void name##_batches(const void *context, int64_t first, int64_t end) {                \
    const lk_random_arguments random = *(const lk_random_arguments *)context;                                \
    batch bits = {0};                                                                                        \
    for (int64_t index = first; index < end; index++) {                                                      \
      draw(&random, per_block, index, &bits);                                                                \
      __typeof__(type) *output = (type *)random.output + bits.first;                                         \
      int64_t count = bits.count;                                                                            \
      _Pragma("omp simd") for (int64_t i = 0; i < count; i++) output[i] = (value);                           \
    }                                                                                                        \
  }                                                                                                          \
  static lk_status name(lk_device *device, const void *arguments) {                                          \
    (void)device;                                                                                            \
    int64_t count = ((const lk_random_arguments *)arguments)->count;                                         \
    lk_cpu_parallel(LK_CEIL_DIV(count, (int64_t)BLOCKS *(per_block)), 4 * count, name##_batches, arguments); \
    return LK_OK;                                                                                            \
  }                                                                                                          \
  LK_KERNEL(#name, dtype, name)

#ifdef LK_ELEMENT_INT64
RANDOM_KERNEL(integers, LK_INT64, T, 2, LK_RANDOM_INTEGER(bits.halves[i], random.low, random.span));
RANDOM_KERNEL(keep_mask, LK_BOOL, uint8_t, 4, LK_RANDOM_KEEPS(bits.words[i], random.threshold));
#else
RANDOM_KERNEL(uniform, LK_ELEMENT, T, 2,
              (T)random.shift + (T)random.scale * LK_RANDOM_UNIFORM(bits.halves[i], random.precision));
RANDOM_KERNEL(normal, LK_ELEMENT, T, 2, (T)random.shift + (T)random.scale * LK_RANDOM_NORMAL(bits.halves[i]));
#endif
