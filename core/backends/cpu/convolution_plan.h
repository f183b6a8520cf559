/* This computes float32 convolution through oneDNN. */
#pragma once

#include "device/device.h"
#include "kernels/convolution.h"

/* Leaves *done false, and writes nothing, if oneDNN has no kernel for these sizes. */
lk_status lk_onednn_convolve(lk_device *device, const lk_convolution_arguments *arguments, bool *done);
