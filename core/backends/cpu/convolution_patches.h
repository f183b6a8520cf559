/* This computes float32 convolution as matrix products, which needs no change of layout. */
#pragma once

#include "device/device.h"
#include "kernels/convolution.h"

/* Returns whether the matrices would be large enough to beat oneDNN. */
bool lk_patches_suit(const lk_convolution *sizes);
lk_status lk_patches_convolve(lk_device *device, const lk_convolution_arguments *arguments);
