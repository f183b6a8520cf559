/* IDX is the format of MNIST and Fashion-MNIST. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

/* Reads a plain or gzipped file onto the CPU. Signed bytes and 16-bit integers become int32. */
lk_status lk_idx_read(const char *path, lk_tensor **out);

LK_END_C
