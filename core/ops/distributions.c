/* These random ops transform the uniform, normal and integer draws of ops/random.h. No gradient flows through
 * a draw. */
#include "autograd/autograd.h"
#include "ops/compose.h"
#include "ops/copy.h"
#include "ops/create.h"
#include "ops/elementwise.h"
#include "ops/generator.h"
#include "ops/random.h"
#include "tensor/copy.h"

#include <math.h>

static lk_status draw_uniform(const lk_tensor *model, lk_dtype dtype, lk_tensor **out) {
  LK_TRY(lk_tensor_new(&model->layout.shape, dtype, model->storage->device, out));
  return lk_fill_uniform(*out, 0, 1);
}

/* Gives a mask with the shape of `model`. */
static lk_status draw_bernoulli(const lk_tensor *model, lk_operand p, lk_tensor **out) {
  if (p.tensor) {
    LK_TRY(lk_tensor_check_floating(p.tensor));
    LK_TRY(lk_check_range("each probability", p.tensor, 0, 1));
  } else {
    double chance = lk_scalar_to_real(p.number);
    LK_REQUIRE(chance >= 0 && chance <= 1, "p must be from 0 to 1, got %g", chance);
  }
  LK_TRY(draw_uniform(model, model->dtype == LK_FLOAT64 ? LK_FLOAT64 : LK_FLOAT32, out));
  return LK_APPLY(lt, out, LK_TENSOR(*out), p);
}

LK_OP(bernoulli, "tensor x, number? p, *, " LK_GENERATOR_OPTION " -> tensor",
      "Ones and zeros. Each element of x is its chance of a one, unless p is given.") {
  LK_TRY(draw_bernoulli(in[0].tensor, in[1].given ? LK_REAL(in[1].number) : in[0].operand, &out->tensor));
  return lk_tensor_cast(&out->tensor, in[0].tensor->dtype);
}

LK_OP(bernoulli_, "tensor x, operand? p, *, " LK_GENERATOR_OPTION " -> tensor",
      "Fills x with ones and zeros. The chance of a one is p, by default 0.5.") {
  LK_TRY(draw_bernoulli(in[0].tensor, in[1].given ? in[1].operand : LK_REAL(0.5), &out->tensor));
  return lk_write_back(in[0].tensor, out);
}

/* In float32, one draw in 2^24 would be exactly 0, and a Gumbel sample made from it infinite. */
LK_OP(exponential_, "tensor x, number lambd = 1, *, " LK_GENERATOR_OPTION " -> tensor",
      "Fills x with exponentially distributed values of that rate.") {
  lk_tensor **y = &out->tensor;
  LK_TRY(lk_tensor_check_floating(in[0].tensor));
  LK_REQUIRE(in[1].number > 0, "lambd must be positive, got %g", in[1].number);
  LK_TRY(draw_uniform(in[0].tensor, LK_FLOAT64, y));
  LK_TRY(LK_APPLY(neg, y, LK_TENSOR(*y)));
  LK_TRY(LK_APPLY(log1p, y, LK_TENSOR(*y)));
  LK_TRY(LK_APPLY(div, y, LK_TENSOR(*y), LK_REAL(-in[1].number)));
  return lk_write_back(in[0].tensor, out);
}

static lk_status begin_normal(const lk_value *in, lk_results *out) {
  lk_operand operands[] = {in[0].operand, in[1].operand};
  lk_shape shape = in[2].given ? in[2].shape : (lk_shape){0};
  lk_device *device = lk_device_cpu();
  bool has_tensor = in[0].tensor || in[1].tensor;
  LK_REQUIRE(has_tensor != in[2].given, "give a size if mean and std are both numbers, and only then");
  for (int i = 0; i < 2; i++) {
    const lk_tensor *given = operands[i].tensor;
    if (given) LK_TRY(lk_shape_broadcast(&shape, &given->layout.shape, &shape));
    if (given && device == lk_device_cpu()) device = given->storage->device;
  }
  return lk_creation_begin(in + 3, &shape, has_tensor ? lk_operands_dtype(operands, 2) : LK_FLOAT32, device,
                           out);
}

LK_OP(normal, "operand mean, operand std, shape? size" LK_RANDOM_CREATION_OPTIONS,
      "Normal values, with a mean and a standard deviation that broadcast, or else of that size.") {
  LK_NO_GRAD();
  LK_TRY(begin_normal(in, out));
  if (in[1].tensor) LK_TRY(lk_check_range("std", in[1].tensor, 0, INFINITY));
  LK_TRY(lk_fill_normal(out->tensor, in[2].given ? lk_scalar_to_real(in[0].operand.number) : 0,
                        in[1].tensor ? 1 : lk_scalar_to_real(in[1].operand.number)));
  lk_operand y = LK_TENSOR(out->tensor);
  if (in[1].tensor) LK_TRY(lk_elementwise_in_place(lk_formula_mul, (lk_operand[]){y, in[1].operand}));
  return in[2].given ? LK_OK : lk_elementwise_in_place(lk_formula_add, (lk_operand[]){y, in[0].operand});
}

/* One bound is the upper one. */
static lk_status fill_between(lk_tensor *x, const lk_value bounds[2]) {
  return bounds[1].given ? lk_fill_integers(x, bounds[0].integer, bounds[1].integer)
                         : lk_fill_integers(x, 0, bounds[0].integer);
}

LK_OP(randint_like, "tensor x, integer low, integer? high" LK_RANDOM_CREATION_OPTIONS,
      "randint, with the shape, dtype and device of x. One bound is the upper one.") {
  LK_NO_GRAD();
  LK_TRY(lk_creation_begin_like(in + 3, in[0].tensor, out));
  return fill_between(out->tensor, in + 1);
}

LK_OP(random_, "tensor x, integer? from, integer? to, *, " LK_GENERATOR_OPTION " -> tensor",
      "Fills x with integers from `from` up to `to`. One bound is the upper one, and with none the dtype "
      "sets it.") {
  static const int64_t ends[] = {[LK_BOOL] = 2,
                                 [LK_UINT8] = 256,
                                 [LK_INT32] = 1LL << 31,
                                 [LK_INT64] = INT64_MAX,
                                 [LK_FLOAT16] = (1 << 11) + 1,
                                 [LK_BFLOAT16] = (1 << 8) + 1,
                                 [LK_FLOAT32] = (1 << 24) + 1,
                                 [LK_FLOAT64] = (1LL << 53) + 1};
  lk_tensor *x = in[0].tensor;
  LK_TRY(in[1].given ? fill_between(x, in + 1)
                     : lk_fill_integers(x, 0, in[2].given ? in[2].integer : ends[x->dtype]));
  return lk_tensor_share(x, &out->tensor);
}
