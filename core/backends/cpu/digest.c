#include "kernels/digest.h"
#include "backends/cpu/cpu.h"

#include <stdatomic.h>

LK_VECTORISED static uint32_t hash_words(const char *data, int64_t first, int64_t end) {
  uint32_t sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = first; i < end; i++) {
    uint32_t word;
    memcpy(&word, data + 4 * i, sizeof word);
    sum += lk_digest_mix(word, (uint32_t)i);
  }
  return sum;
}

static lk_status digest(lk_device *device, const void *arguments) {
  (void)device;
  const lk_digest_arguments *job = arguments;
  for (const lk_digest_piece *piece = job->pieces; piece < job->pieces + job->count; piece++) {
    int64_t first = 0, end = 0, complete = piece->bytes / 4;
    lk_digest_window(piece, job->header, &first, &end);
    uint32_t sum = hash_words(piece->data, first, LK_MIN(end, complete));
    if (end > complete) sum += lk_digest_mix(lk_digest_word_by_bytes(piece, complete), (uint32_t)complete);
    lk_slot_digests *slot = &lk_slots_after(job->header)[piece->slot];
    *(job->is_post_step ? &slot->post_step : &slot->current) += sum;
    if (!job->is_post_step) job->header->total += sum;
  }
  return LK_OK;
}
LK_KERNEL("digest", LK_FLOAT32, digest);

#define DEFINE_SEARCH(name, type)                                                                        \
  LK_VECTORISED static bool name(const lk_finite_piece *piece, int64_t first, int64_t end) {             \
    const type *values = (const type *)piece->data;                                                      \
    type mask = (type)lk_exponent_mask(piece->dtype), step = (type)lk_exponent_step(piece), carries = 0; \
    _Pragma("GCC unroll 4") for (int64_t i = first; i < end; i++) carries |= (values[i] & mask) + step;  \
    return carries >> (8 * sizeof(type) - 1);                                                            \
  }
DEFINE_SEARCH(search_16_bits, uint16_t)
DEFINE_SEARCH(search_32_bits, uint32_t)
DEFINE_SEARCH(search_64_bits, uint64_t)

typedef struct search {
  const lk_finite_piece *piece;
  atomic_bool *found;
} search;

/* It goes backwards, because a bucket's end was written last and is still in the cache, and its beginning is
 * read next. */
static void search_range(const void *context, int64_t first, int64_t end) {
  enum { STRETCH = 16 << 10 };
  const lk_finite_piece *piece = ((const search *)context)->piece;
  bool found = false;
  for (; end > first && !found; end -= STRETCH) {
    int64_t start = LK_MAX(first, end - STRETCH);
    found = piece->dtype == LK_FLOAT32   ? search_32_bits(piece, start, end)
            : piece->dtype == LK_FLOAT64 ? search_64_bits(piece, start, end)
                                         : search_16_bits(piece, start, end);
  }
  if (found) atomic_store(((const search *)context)->found, true);
}

static lk_status find_nonfinite(lk_device *device, const void *arguments) {
  (void)device;
  const lk_finite_arguments *job = arguments;
  for (const lk_finite_piece *piece = job->pieces; piece < job->pieces + job->count && !*job->found;
       piece++) {
    atomic_bool found = false;
    lk_cpu_parallel(piece->count, piece->count / 2, search_range, &(search){piece, &found});
    if (found) *job->found = piece->label;
  }
  return LK_OK;
}
LK_KERNEL("find_nonfinite", LK_FLOAT32, find_nonfinite);

LK_VECTORISED static void encode_slots(lk_encode_arguments job) {
  const lk_slot_input *inputs = job.inputs.host;
  for (int slot = 0; slot < job.layout.slots; slot++) lk_encode_slot(&job, slot, inputs[slot]);
}

static lk_status encode_digests(lk_device *device, const void *arguments) {
  (void)device;
  const lk_encode_arguments *job = arguments;
  encode_slots(*job);
  lk_encode_header(job, ((const lk_slot_input *)job->inputs.host)[job->layout.slots]);
  return LK_OK;
}
LK_KERNEL("encode_digests", LK_FLOAT32, encode_digests);

__attribute__((flatten)) LK_VECTORISED static void compare_slots(lk_compare_arguments job) {
  for (int slot = 0; slot < job.layout.slots; slot++) lk_compare_slot(&job, slot);
}

static lk_status compare_digests(lk_device *device, const void *arguments) {
  (void)device;
  const lk_compare_arguments *job = arguments;
  compare_slots(*job);
  for (int member = 0; member < job->layout.ranks; member++) lk_compare_rank(job, member);
  return LK_OK;
}
LK_KERNEL("compare_digests", LK_FLOAT32, compare_digests);
