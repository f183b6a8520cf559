/* A running hash (FNV-1a) lets ranks check that they agree on something too long to post whole. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define LK_HASH_START UINT64_C(0xcbf29ce484222325)

static inline uint64_t lk_hash_add(uint64_t hash, const void *data, size_t bytes) {
  for (size_t i = 0; i < bytes; i++) {
    /* The analyser wrongly believes that the later bytes of a wider value are unset. */
    /* NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult) */
    hash = (hash ^ ((const unsigned char *)data)[i]) * UINT64_C(0x100000001b3);
  }
  return hash;
}
