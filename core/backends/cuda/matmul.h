#pragma once

#include "device/table.h"
#include "ops/matmul_kernel.h"
#include "tensor/dtype.h"

LK_BEGIN_C

/* A plain tiled kernel, for integers and for whatever cuBLASLt has no algorithm for. */
lk_status lk_cuda_matmul_tiled(lk_device *device, lk_dtype dtype, const lk_matmul_arguments *product);

/* cuBLASLt, for floating point and sizes that fit 32 bits. With no algorithm, it calls the above. */
lk_status lk_cuda_matmul_blas(lk_device *device, lk_dtype dtype, const lk_matmul_arguments *product);

LK_END_C
