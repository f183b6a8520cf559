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
    *(job->is_left ? &slot->left : &slot->now) += sum;
    if (!job->is_left) job->header->total += sum;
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

static void search_range(const void *context, int64_t first, int64_t end) {
  const lk_finite_piece *piece = ((const search *)context)->piece;
  bool found = piece->dtype == LK_FLOAT32   ? search_32_bits(piece, first, end)
               : piece->dtype == LK_FLOAT64 ? search_64_bits(piece, first, end)
                                            : search_16_bits(piece, first, end);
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

LK_VECTORISED static void cast_slots(lk_cast_arguments job) {
  const lk_claim *claims = job.claims.host;
  for (int slot = 0; slot < job.layout.slots; slot++) lk_cast_slot(&job, slot, claims[slot]);
}

static lk_status cast_digests(lk_device *device, const void *arguments) {
  (void)device;
  const lk_cast_arguments *job = arguments;
  cast_slots(*job);
  lk_cast_header(job, ((const lk_claim *)job->claims.host)[job->layout.slots]);
  return LK_OK;
}
LK_KERNEL("cast_digests", LK_FLOAT32, cast_digests);

__attribute__((flatten)) LK_VECTORISED static void judge_slots(lk_judge_arguments job) {
  for (int slot = 0; slot < job.layout.slots; slot++) lk_judge_slot(&job, slot);
}

static lk_status judge_digests(lk_device *device, const void *arguments) {
  (void)device;
  const lk_judge_arguments *job = arguments;
  judge_slots(*job);
  for (int member = 0; member < job->layout.ranks; member++) lk_judge_rank(job, member);
  return LK_OK;
}
LK_KERNEL("judge_digests", LK_FLOAT32, judge_digests);
