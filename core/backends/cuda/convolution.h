/* Convolution through cuDNN also needs these kernels of our own. */
#pragma once

#include "device/device.h"
#include "kernels/convolution.h"

LK_BEGIN_C

/* Does all the work of the kernel "convolution", slowly, for sizes that cuDNN declines. */
lk_status lk_cuda_convolve_by_definition(lk_device *device, lk_dtype dtype,
                                         const lk_convolution_arguments *arguments);
lk_status lk_cuda_add_convolution_bias(lk_device *device, lk_dtype dtype,
                                       const lk_convolution_arguments *arguments);

LK_END_C
