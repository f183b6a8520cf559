/* These ops work on the bits of integers. On booleans they are the logical ops. */
#include "ops/elementwise.h"
#include "ops/op.h"
#include "tensor/layout.h"

static lk_status apply(lk_formula formula, bool in_place, lk_operand a, lk_operand b, lk_results *out) {
  lk_operand inputs[] = {a, b};
  lk_dtype dtype = lk_operands_dtype(inputs, 2);
  bool shifts = formula == lk_formula_shift_left || formula == lk_formula_shift_right;
  LK_REQUIRE(!lk_dtype_is_floating(dtype) && !(shifts && dtype == LK_BOOL), "expected integers%s, got %s",
             shifts ? "" : " or booleans", lk_dtype_name(dtype));
  if (!in_place) return lk_elementwise(formula, inputs, &out->tensor);
  LK_TRY(lk_elementwise_in_place(formula, inputs));
  return lk_tensor_share(a.tensor, &out->tensor);
}

#define BITWISE_OP(name, formula, help)                                           \
  LK_OP(name, "operand a, operand b -> tensor", help) {                           \
    return apply(lk_formula_##formula, false, in[0].operand, in[1].operand, out); \
  }                                                                               \
  LK_OP(name##_, "tensor a, operand b -> tensor", help) {                         \
    return apply(lk_formula_##formula, true, in[0].operand, in[1].operand, out);  \
  }

BITWISE_OP(bitwise_and, bit_and, "The bits that both have: a & b.")
BITWISE_OP(bitwise_or, bit_or, "The bits that either has: a | b.")
BITWISE_OP(bitwise_xor, bit_xor, "The bits that just one has: a ~ b.")
BITWISE_OP(bitwise_left_shift, shift_left, "a, shifted left by b bits: a << b.")
BITWISE_OP(bitwise_right_shift, shift_right, "a, shifted right by b bits, keeping its sign: a >> b.")

static lk_status invert(bool in_place, const lk_value *in, lk_results *out) {
  lk_operand every_bit = in[0].tensor->dtype == LK_BOOL ? LK_NUMBER(lk_scalar_bool(true)) : LK_INTEGER(-1);
  return apply(lk_formula_bit_xor, in_place, in[0].operand, every_bit, out);
}

LK_OP(bitwise_not, "tensor a -> tensor", "Every bit flipped: ~a.") { return invert(false, in, out); }
LK_OP(bitwise_not_, "tensor a -> tensor", "Every bit flipped: ~a.") { return invert(true, in, out); }
