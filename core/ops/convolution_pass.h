/* A convolution ties three tensors together, and a pass computes any one of them from the other two. The
 * forward pass writes the output, and a transposed convolution writes the input. The gradient of a pass is
 * another pass. */
#pragma once

#include "kernels/convolution.h"
#include "tensor/tensor.h"

LK_BEGIN_C

typedef struct lk_convolution_pass {
  const char *name;
  lk_convolution sizes; /* The batch may be empty. The format is chosen from the tensors. */
  lk_convolution_role written;
} lk_convolution_pass;

/* The tensors are numbered by role, and then comes a bias for the channels of what is written. */
enum { LK_CONVOLUTION_BIAS = LK_CONVOLUTION_ROLES, LK_CONVOLUTION_TENSORS };

/* The tensors have been checked, and have only the axes that are in use. The written one is NULL, and the
 * bias may be. */
lk_status lk_convolve(lk_convolution_pass pass, lk_tensor *const given[LK_CONVOLUTION_TENSORS],
                      lk_tensor **out);

LK_END_C
