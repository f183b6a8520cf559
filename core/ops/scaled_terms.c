/* These are the two ops with which optimizers are usually written, besides lerp. */
#include "ops/compose.h"
#include "ops/elementwise.h"
#include "ops/op.h"
#include "tensor/layout.h"

/* Computes a + value * formula(b, c). */
static lk_status add_term(lk_formula formula, bool in_place, const lk_value *in, lk_results *out) {
  lk_operand operands[] = {in[0].operand, in[1].operand, in[2].operand};
  lk_dtype dtype = lk_operands_dtype(operands, 3);
  bool is_real = lk_dtype_is_floating(dtype);
  LK_REQUIRE(is_real || (formula == lk_formula_mul && dtype != LK_BOOL),
             "expected floating-point tensors, got %s", lk_dtype_name(dtype));
  LK_AUTO lk_tensor *term = NULL;
  LK_TRY(lk_elementwise(formula, operands + 1, &term));
  operands[1] = LK_TENSOR(term);
  LK_TRY(lk_coefficient("value", in[3].number, dtype, &operands[2]));
  if (!in_place) return lk_elementwise(lk_formula_add_scaled, operands, &out->tensor);
  LK_TRY(lk_elementwise_in_place(lk_formula_add_scaled, operands));
  return lk_tensor_share(in[0].tensor, &out->tensor);
}

#define SIGNATURE "tensor a, tensor b, tensor c, *, number value = 1 -> tensor"
#define TERM_OP(name, formula, help)                                                      \
  LK_OP(name, SIGNATURE, help) { return add_term(lk_formula_##formula, false, in, out); } \
  LK_OP(name##_, SIGNATURE, help) { return add_term(lk_formula_##formula, true, in, out); }

TERM_OP(addcmul, mul, "a + value * b * c.")
TERM_OP(addcdiv, div, "a + value * b / c.")
