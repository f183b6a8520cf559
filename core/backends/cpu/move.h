/* These functions move elements without looking at them. */
#pragma once

#include <stdint.h>
#include <string.h>

#define LK_MOVE_EACH(size)                                                                       \
  for (int64_t i = 0; i < count; i++) memmove(to + i * to_stride, from + i * from_stride, size); \
  break

static inline void lk_cpu_move(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                               int64_t size, int64_t count) {
  if (to_stride == size && from_stride == size && count > 1) {
    memmove(to, from, (size_t)(size * count));
    return;
  }
  switch (size) {
  case 1: LK_MOVE_EACH(1);
  case 2: LK_MOVE_EACH(2);
  case 4: LK_MOVE_EACH(4);
  default: LK_MOVE_EACH(8);
  }
}
