/* Random numbers are counter-based (Philox 4x32-10). A value depends only on the seed and its position in the
 * stream, so every device and every thread count draws the same ones. */
#pragma once

#include "base/macros.h"

#include <stdint.h>

LK_BEGIN_C

typedef struct lk_random {
  uint64_t seed;
  uint64_t position; /* in blocks */
} lk_random;

typedef struct lk_random_block {
  uint32_t word[4];
} lk_random_block;

/* The process has one generator, shared by all devices. */
lk_random lk_random_state(void);
void lk_random_set_state(lk_random state);
/* Reserves the next `blocks` blocks of the generator's stream. */
lk_random lk_random_take(uint64_t blocks);

LK_SHARED lk_random_block lk_random_block_at(lk_random stream, uint64_t index) {
  uint64_t counter = stream.position + index;
  uint32_t c0 = (uint32_t)counter, c1 = (uint32_t)(counter >> 32), c2 = 0, c3 = 0;
  uint32_t k0 = (uint32_t)stream.seed, k1 = (uint32_t)(stream.seed >> 32);
  for (int round = 0; round < 10; round++) {
    uint64_t p0 = (uint64_t)0xD2511F53U * c0, p1 = (uint64_t)0xCD9E8D57U * c2;
    c0 = (uint32_t)(p1 >> 32) ^ c1 ^ k0;
    c1 = (uint32_t)p1;
    c2 = (uint32_t)(p0 >> 32) ^ c3 ^ k1;
    c3 = (uint32_t)p0;
    k0 += 0x9E3779B9U;
    k1 += 0xBB67AE85U;
  }
  lk_random_block block = {{c0, c1, c2, c3}};
  return block;
}

/* Returns the first or second 64 bits of a block, low word first, as they lie in memory. */
LK_SHARED uint64_t lk_random_half(lk_random_block block, int half) {
  return half ? (uint64_t)block.word[3] << 32 | block.word[2] : (uint64_t)block.word[1] << 32 | block.word[0];
}

LK_END_C
