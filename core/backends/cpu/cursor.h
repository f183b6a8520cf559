/* A cursor walks an lk_loop row by row, a row being its innermost dimension. */
#pragma once

#include "tensor/loop.h"

typedef struct lk_cursor {
  const lk_loop *loop;
  int64_t index[LK_MAX_DIMS];
  char *at[LK_LOOP_MAX_OPERANDS]; /* each operand's current element */
} lk_cursor;

static inline void lk_cursor_start(lk_cursor *cursor, const lk_loop *loop, int64_t element) {
  cursor->loop = loop;
  for (int i = 0; i < LK_LOOP_MAX_OPERANDS; i++) {
    const lk_loop_operand *operand = &loop->operand[i];
    cursor->at[i] = i < loop->operand_count && operand->data ? operand->data : (char *)&operand->number.as;
  }
  for (int dim = 0; dim < loop->ndim; dim++) {
    cursor->index[dim] = element ? element % loop->size[dim] : 0;
    element = element ? element / loop->size[dim] : 0;
    for (int i = 0; i < loop->operand_count; i++)
      cursor->at[i] += cursor->index[dim] * loop->operand[i].stride[dim];
  }
}

static inline int64_t lk_cursor_row_left(const lk_cursor *cursor) {
  return cursor->loop->size[0] - cursor->index[0];
}

/* `count` must not pass the end of the row. */
static inline void lk_cursor_advance(lk_cursor *cursor, int64_t count) {
  const lk_loop *loop = cursor->loop;
  for (int dim = 0; dim < loop->ndim; dim++, count = 1) {
    bool wraps = cursor->index[dim] + count == loop->size[dim];
    int64_t move = wraps ? -cursor->index[dim] : count;
    cursor->index[dim] += move;
    for (int i = 0; i < loop->operand_count; i++) cursor->at[i] += move * loop->operand[i].stride[dim];
    if (!wraps) return;
  }
}
