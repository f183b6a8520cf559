#pragma once

#include "device/table.h"
#include "kernels/matmul.h"
#include "tensor/dtype.h"

LK_BEGIN_C

/* This is a plain tiled kernel, for integers and for whatever cuBLASLt has no algorithm for. */
lk_status lk_cuda_matmul_tiled(lk_device *device, lk_dtype dtype, const lk_matmul_arguments *product);

/* Offers cuBLASLt a floating-point product once. `*refusal` is NULL if it was queued. Otherwise it says why
 * not, and nothing has been written. */
lk_status lk_cuda_matmul_blas(lk_device *device, lk_dtype dtype, bool in_tf32,
                              const lk_matmul_arguments *product, const char **refusal);
/* Does the same for a bfloat16 product with an epilogue. */
lk_status lk_cuda_fused_matmul_blas(lk_device *device, const lk_fused_matmul_arguments *fused,
                                    const char **refusal);

/* Offers a plain product in other forms too, and calls the tiled kernel if cuBLASLt declines them all
 * (fallback.h). */
lk_status lk_cuda_matmul_retrying(lk_device *device, lk_dtype dtype, bool in_tf32,
                                  const lk_matmul_arguments *product);

/* Finds whether cuBLASLt has passed its self-check in a dtype. */
lk_status lk_cuda_trusts_blas(lk_device *device, lk_dtype dtype, bool *trusted);

LK_END_C
