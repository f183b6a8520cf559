/* These kernels compute fused attention in bfloat16, on tensor cores. */
#pragma once

#include "kernels/attention.h"

LK_BEGIN_C

enum { LK_CUDA_WIDEST_HEAD = 128 };

/* These are the kernels "attention" and "attention_backward". */
lk_status lk_cuda_attention(lk_device *device, const void *arguments);
lk_status lk_cuda_attention_backward(lk_device *device, const void *arguments);

LK_END_C
