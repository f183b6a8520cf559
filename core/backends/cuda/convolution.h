/* These are the two ways of running the kernel "convolution". convolution.c chooses between them. */
#pragma once

#include "device/device.h"
#include "kernels/convolution.h"

LK_BEGIN_C

/* Does all the work of the kernel "convolution", slowly, for sizes that cuDNN declines. */
lk_status lk_cuda_convolve_by_definition(lk_device *device, lk_dtype dtype,
                                         const lk_convolution_arguments *arguments);

/* A form is one way to put a convolution to cuDNN. */
typedef struct lk_cudnn_form {
  lk_dtype dtype;
  bool in_tf32, channels_last;
  bool uses_list; /* It takes the best other algorithm that cuDNN lists, in place of the usual one. */
} lk_cudnn_form;

/* Copies the tensors into the form if they are in another. `*refusal` is NULL if the work was queued, and
 * otherwise says why not. */
lk_status lk_cudnn_convolve(lk_device *device, lk_dtype dtype, const lk_convolution_arguments *arguments,
                            const lk_cudnn_form *form, const char **refusal);

LK_END_C
