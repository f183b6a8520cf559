/* A loop describes an iteration over strided operands. Every element-wise kernel takes one as its
 * arguments. */
#pragma once

#include "device/kernel.h"
#include "tensor/layout.h"

LK_BEGIN_C

enum { LK_LOOP_MAX_OPERANDS = 5 };

typedef struct lk_loop_operand {
  char *data; /* NULL when the operand is `number` */
  lk_dtype dtype;
  lk_scalar number;
  int64_t stride[LK_MAX_DIMS]; /* in bytes */
} lk_loop_operand;

/* Dimensions run from the innermost, with neighbours merged where every operand allows. There is at least
 * one. Operand 0 is written. A kernel registered for a dtype computes in it, and converts operands of any
 * other. */
typedef struct lk_loop {
  int ndim, operand_count;
  int64_t numel;
  int64_t size[LK_MAX_DIMS];
  lk_loop_operand operand[LK_LOOP_MAX_OPERANDS];
} lk_loop;

/* Every input must expand to the shape of `output`. */
void lk_loop_plan(lk_loop *loop, lk_tensor *output, const lk_operand *inputs, int input_count);

/* Runs an element-wise kernel in `dtype`, widened. Kernels never see an empty loop. */
lk_status lk_loop_run(lk_kernel *kernel, lk_dtype dtype, lk_tensor *output, const lk_operand *inputs,
                      int input_count);

lk_status lk_kernel_run(lk_kernel *kernel, lk_device *device, lk_dtype dtype, const void *arguments);
/* Returns `dtype` where the device has that kernel, and otherwise the wider one that the op must convert
 * to. */
lk_dtype lk_kernel_dtype(lk_kernel *kernel, const lk_device *device, lk_dtype dtype);

LK_END_C
