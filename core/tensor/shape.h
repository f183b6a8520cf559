/* A shape lists a tensor's sizes. These functions broadcast shapes, and check dimensions and positions. */
#pragma once

#include "base/status.h"

#include <stdbool.h>
#include <stdint.h>

LK_BEGIN_C

enum { LK_MAX_DIMS = 12 };

typedef struct lk_shape {
  int ndim;
  int64_t size[LK_MAX_DIMS];
} lk_shape;

/* Refuses negative sizes, and shapes so large that offsets could overflow. */
lk_status lk_shape_count(const lk_shape *shape, int64_t *numel);
/* Returns the product of the sizes from `first` up to, not including, `end`. */
int64_t lk_shape_product(const lk_shape *shape, int first, int end);
bool lk_shape_equal(const lk_shape *a, const lk_shape *b);
/* `out` may be one of the two inputs. */
lk_status lk_shape_broadcast(const lk_shape *a, const lk_shape *b, lk_shape *out);
bool lk_shape_expands_to(const lk_shape *from, const lk_shape *to);
lk_status lk_shape_insert(lk_shape *shape, int dim, int64_t size);
void lk_shape_remove(lk_shape *shape, int dim);

/* Resolves a dimension that may count from the end. A scalar is treated as if it had one dimension. */
lk_status lk_shape_dim(const lk_shape *shape, int64_t dim, int *out);
/* Does the same for an op that needs the dimension to exist. */
lk_status lk_shape_real_dim(const lk_shape *shape, int64_t dim, int *out);
/* Resolves a position along a dimension. */
lk_status lk_shape_position(const lk_shape *shape, int dim, int64_t position, int64_t *out);

/* Returns a dimension or position as messages write it. */
static inline long long lk_ordinal(int64_t index) {
  return index >= 0 && index < INT64_MAX ? index + 1 : index;
}

typedef struct lk_shape_text {
  char text[LK_MAX_DIMS * 22 + 3];
} lk_shape_text;
lk_shape_text lk_shape_format(const lk_shape *shape);
/* Gives a text such as "[2, 3]", which is valid until the end of the statement. */
#define LK_SHAPE_TEXT(shape) (lk_shape_format(shape).text)

LK_END_C
