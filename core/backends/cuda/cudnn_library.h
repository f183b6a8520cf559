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
  X(cudnnSetTensorNdDescriptor)                     \
  X(cudnnDestroyTensorDescriptor)                   \
  X(cudnnCreateFilterDescriptor)                    \
  X(cudnnSetFilterNdDescriptor)                     \
  X(cudnnDestroyFilterDescriptor)                   \
  X(cudnnCreateConvolutionDescriptor)               \
  X(cudnnSetConvolutionNdDescriptor)                \
  X(cudnnSetConvolutionGroupCount)                  \
  X(cudnnSetConvolutionMathType)                    \
  X(cudnnDestroyConvolutionDescriptor)              \
  X(cudnnGetConvolutionForwardWorkspaceSize)        \
  X(cudnnGetConvolutionBackwardDataWorkspaceSize)   \
  X(cudnnGetConvolutionBackwardFilterWorkspaceSize) \
  X(cudnnGetConvolutionForwardAlgorithm_v7)         \
  X(cudnnGetConvolutionBackwardDataAlgorithm_v7)    \
  X(cudnnGetConvolutionBackwardFilterAlgorithm_v7)  \
  X(cudnnConvolutionForward)                        \
  X(cudnnConvolutionBackwardData)                   \
  X(cudnnConvolutionBackwardFilter)

#define LK_CUDNN_FIELD(name) __typeof__(name) *name; /* NOLINT(bugprone-macro-parentheses) */
typedef struct lk_cudnn_library {
  LK_CUDNN_FUNCTIONS(LK_CUDNN_FIELD)
} lk_cudnn_library;

lk_status lk_cudnn_load(const lk_cudnn_library **out);

LK_END_C
