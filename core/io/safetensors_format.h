/* The reader and the writer of safetensors share these definitions. */
#pragma once

#include "tensor/dtype.h"

#define LK_SAFETENSORS_NOTES "__metadata__"
/* The checksum is our own addition to the format. It is a last tensor of four bytes, which are the CRC-32 of
 * all the file's others. */
#define LK_SAFETENSORS_CHECKSUM "__checksum__"

enum { LK_SAFETENSORS_MOST_HEADER = 100000000 }; /* bytes; the reference library's limit */

/* Tensors are stored in order of `place`, as the reference library does. Wide elements come first, so that
 * every tensor is aligned with no padding. */
static const struct {
  const char *name;
  int place;
} lk_safetensors_dtypes[LK_DTYPE_COUNT] = {
    [LK_INT64] = {"I64", 0}, [LK_FLOAT64] = {"F64", 1},   [LK_FLOAT32] = {"F32", 2},
    [LK_INT32] = {"I32", 3}, [LK_BFLOAT16] = {"BF16", 4}, [LK_FLOAT16] = {"F16", 5},
    [LK_UINT8] = {"U8", 6},  [LK_BOOL] = {"BOOL", 7},
};
