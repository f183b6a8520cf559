#pragma once

#include "device/table.h"
#include "kernels/matmul.h"
#include "tensor/dtype.h"

LK_BEGIN_C

/* This is a plain tiled kernel, for integers and for whatever cuBLASLt has no algorithm for. */
lk_status lk_cuda_matmul_tiled(lk_device *device, lk_dtype dtype, const lk_matmul_arguments *product);

/* Multiplies with cuBLASLt, for floating point and sizes that fit 32 bits. If that has no algorithm, this
 * calls the tiled kernel. */
lk_status lk_cuda_matmul_blas(lk_device *device, lk_dtype dtype, const lk_matmul_arguments *product);

LK_END_C
