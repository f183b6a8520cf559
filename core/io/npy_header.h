/* These functions read the header of NumPy's .npy format, in versions 1 to 3. */
#pragma once

#include "io/source.h"
#include "tensor/tensor.h"

LK_BEGIN_C

#define LK_NPY_MAGIC "\x93NUMPY"

typedef struct lk_npy_header {
  char type[24]; /* such as "f4", without its byte order */
  bool big_endian, fortran_order;
  lk_shape shape;
  long long data_start;
} lk_npy_header;

/* Reads each byte once, in order. */
lk_status lk_npy_read_header(const lk_source *file, lk_npy_header *out);

/* The rest of the file must be exactly the array. */
lk_status lk_npy_check_size(const lk_source *file, const lk_npy_header *header, int element_bytes);

/* Reads the header and the array from a file that is open. */
lk_status lk_npy_read_source(const lk_source *file, lk_tensor **out);

LK_END_C
