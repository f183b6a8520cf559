/* Element-wise ops broadcast and promote as PyTorch's do. kernels/formulas/ defines them. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

typedef enum lk_formula {
#define LK_FORMULA(name, kind, inputs, value, help) lk_formula_##name,
#define LK_DERIVATIVE(name, input, operands, value)
#include "kernels/formulas/all.def"
  LK_FORMULA_COUNT
} lk_formula;

/* `inputs` has as many entries as the formula takes. */
lk_status lk_elementwise(lk_formula formula, const lk_operand *inputs, lk_tensor **out);
/* Writes the result over the first input. */
lk_status lk_elementwise_in_place(lk_formula formula, const lk_operand *inputs);
/* Use it like this: LK_APPLY(mul, &y, LK_TENSOR(x), LK_REAL(2)). */
#define LK_APPLY(name, out, ...) lk_elementwise(lk_formula_##name, (lk_operand[]){__VA_ARGS__}, out)

/* Returns the dtype to which these operands are promoted. */
lk_dtype lk_operands_dtype(const lk_operand *operands, int count);

LK_END_C
