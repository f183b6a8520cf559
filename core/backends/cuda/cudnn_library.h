/* cuDNN is loaded by the first convolution, so other programs neither need it nor wait for it. */
#pragma once

#include "base/status.h"

#include <cudnn.h>

LK_BEGIN_C

#define LK_CUDNN_FUNCTIONS(X)                       \
  X(cudnnGetErrorString)                            \
  X(cudnnCreate)                                    \
  X(cudnnSetStream)                                 \
  X(cudnnCreateTensorDescriptor)                    \
  X(cudnnSetTensor4dDescriptor)                     \
  X(cudnnDestroyTensorDescriptor)                   \
  X(cudnnCreateFilterDescriptor)                    \
  X(cudnnSetFilter4dDescriptor)                     \
  X(cudnnDestroyFilterDescriptor)                   \
  X(cudnnCreateConvolutionDescriptor)               \
  X(cudnnSetConvolution2dDescriptor)                \
  X(cudnnSetConvolutionGroupCount)                  \
  X(cudnnSetConvolutionMathType)                    \
  X(cudnnDestroyConvolutionDescriptor)              \
  X(cudnnGetConvolutionForwardWorkspaceSize)        \
  X(cudnnGetConvolutionBackwardDataWorkspaceSize)   \
  X(cudnnGetConvolutionBackwardFilterWorkspaceSize) \
  X(cudnnConvolutionForward)                        \
  X(cudnnConvolutionBackwardData)                   \
  X(cudnnConvolutionBackwardFilter)

#define LK_CUDNN_FIELD(name) __typeof__(name) *name; /* NOLINT(bugprone-macro-parentheses) */
typedef struct lk_cudnn_library {
  LK_CUDNN_FUNCTIONS(LK_CUDNN_FIELD)
} lk_cudnn_library;

lk_status lk_cudnn_load(const lk_cudnn_library **out);

LK_END_C
