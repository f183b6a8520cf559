/* A stored type is an element type that files have. An integer type that no tensor has is widened to a dtype
 * that holds its values. */
#pragma once

#include "tensor/dtype.h"

#include <stdbool.h>
#include <stdint.h>

LK_BEGIN_C

typedef struct lk_stored_type {
  const char *name;        /* such as "uint16" */
  const char *npy;         /* such as "u2", or NULL if NumPy lacks it */
  const char *safetensors; /* such as "U16" */
  int bytes;
  lk_dtype dtype; /* that it is read as */
} lk_stored_type;

/* Both return NULL for a type that is not read. */
const lk_stored_type *lk_stored_from_npy(const char *code);
const lk_stored_type *lk_stored_from_safetensors(const char *code);
/* Returns the type that a tensor is written as. */
const lk_stored_type *lk_stored_from_dtype(lk_dtype dtype);

/* Returns the value of one little-endian integer. A uint64 beyond int64's range comes out negative. */
int64_t lk_stored_integer(const lk_stored_type *type, const uint8_t *element);

/* Turns `count` stored elements into elements of the type's dtype, in place. `data` has room for those. */
lk_status lk_stored_decode(const lk_stored_type *type, bool big_endian, uint8_t *data, int64_t count);

LK_END_C
