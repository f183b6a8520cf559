#pragma once

#include "base/random.h"
#include "tensor/tensor.h"

LK_BEGIN_C

typedef struct lk_attention_options {
  double scale, dropout;
  bool causal; /* query i sees keys 0 to i */
} lk_attention_options;

/* An operand is a batch of matrices. Strides count elements, and are 0 where it is broadcast. */
typedef struct lk_attention_operand {
  const void *data;
  int64_t batch_stride[LK_MAX_DIMS], row_stride, column_stride;
} lk_attention_operand;

/* The fused kernels never hold all the weights at once. No size is 0. Except in the
 * mask, rows are dense and do not overlap. Dropout keeps what "keep_mask" would of [batch, queries, keys].
 *   "attention"           sets the output
 *   "attention_backward"  sets each gradient whose data is not NULL
 * A mask that is not bool has the kernel's dtype, widened. */
typedef struct lk_attention_arguments {
  lk_shape batch;
  int64_t queries, keys, width, value_width;
  lk_attention_options options;
  lk_random stream;
  lk_attention_operand query, key, value, mask, grad; /* the mask's data may be NULL */
  bool mask_is_bool;
  lk_attention_operand output, grad_query, grad_key, grad_value; /* dense, except for bfloat16 kernels */
  /* Only bfloat16 kernels use these two. Their rows are also aligned to 16 bytes. */
  float *statistics;           /* [batch, queries, LK_ATTENTION_STATISTICS], from forward to backward */
  lk_attention_operand result; /* for backward: the output of forward */
} lk_attention_arguments;

enum { LK_ATTENTION_STATISTICS = 4 };

/* A device whose fused kernels do not take every call also has "attention_offer", which is asked first. */
typedef struct lk_attention_offer {
  int64_t queries, keys, width, value_width;
  bool *accepted;
} lk_attention_offer;

LK_END_C
