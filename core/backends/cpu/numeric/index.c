#include "kernels/index.h"
#include "backends/cpu/cursor.h"
#include "backends/cpu/element.h"
#include "backends/cpu/move.h"

typedef enum index_action { GATHER, SCATTER, SCATTER_ADD } index_action;

static inline void act(index_action action, const lk_loop *loop, char *values, char *table, int64_t count) {
  int64_t value_stride = loop->operand[0].stride[0], table_stride = loop->operand[2].stride[0];
  int64_t size = lk_dtype_size(loop->operand[0].dtype);
  if (action == GATHER) lk_cpu_move(values, value_stride, table, table_stride, size, count);
  if (action == SCATTER) lk_cpu_move(table, table_stride, values, value_stride, size, count);
  for (int64_t i = 0; i < count && action == SCATTER_ADD; i++)
    *(T *)(table + i * table_stride) += *(T *)(values + i * value_stride);
}

/* This uses one thread, so that repeated indices add up in one order. Where a row shares its index, it moves
 * as a whole. */
static inline lk_status visit(const lk_index_arguments *arguments, index_action action) {
  const lk_loop *loop = &arguments->loop;
  int64_t run = loop->operand[1].stride[0] == 0 ? loop->size[0] : 1;
  lk_cursor cursor = {0};
  lk_cursor_start(&cursor, loop, 0);
  for (int64_t element = 0; element < loop->numel; element += run) {
    int64_t given = *(const int64_t *)cursor.at[1],
            index = given < 0 && arguments->wraps ? given + arguments->extent : given;
    LK_REQUIRE(index >= 0 && index < arguments->extent, LK_INDEX_FAULT, (long long)given,
               (long long)arguments->extent);
    act(action, loop, cursor.at[0], cursor.at[2] + index * arguments->stride, run);
    lk_cursor_advance(&cursor, run);
  }
  return LK_OK;
}

static lk_status gather(lk_device *device, const void *arguments) {
  (void)device;
  return visit(arguments, GATHER);
}
LK_CPU_KERNEL("gather", gather);

static lk_status scatter(lk_device *device, const void *arguments) {
  (void)device;
  return visit(arguments, SCATTER);
}
LK_CPU_KERNEL("scatter", scatter);

static lk_status scatter_add(lk_device *device, const void *arguments) {
  (void)device;
  return visit(arguments, SCATTER_ADD);
}
LK_CPU_KERNEL("scatter_add", scatter_add);
