#include "ops/distances.h"

#include "ops/index.h"
#include "ops/layer_steps.h"
#include "ops/statistics.h"

lk_status lk_pairwise_distance(lk_tensor *a, lk_tensor *b, double p, double eps, bool keepdim,
                               lk_tensor **out) {
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_to_wide(a, &y));
  LK_TRY(LK_UPDATE(sub, y, LK_TENSOR(b)));
  if (eps != 0) LK_TRY(LK_UPDATE(add, y, LK_REAL(eps)));
  return lk_norm(y, p, &(lk_dims){1, {-1}}, keepdim, out);
}

LK_FUNCTIONAL_OP(pairwise_distance,
                 "tensor x1, tensor x2, number p = 2, number eps = 1e-6, bool keepdim = false -> tensor",
                 "The p-norm of x1 - x2 + eps, along the last dimension.") {
  lk_dtype dtype = lk_operands_dtype((lk_operand[]){in[0].operand, in[1].operand}, 2);
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_pairwise_distance(in[0].tensor, in[1].tensor, in[2].number, in[3].number, in[4].flag, &y));
  return lk_to_dtype(y, lk_dtype_is_floating(dtype) ? dtype : LK_FLOAT32, &out->tensor);
}

LK_FUNCTIONAL_OP(pdist, "tensor x, number p = 2 -> tensor",
                 "The distance from each row of a matrix to each later row, as one vector.") {
  lk_tensor *x = in[0].tensor;
  LK_TRY(lk_tensor_check_floating(x));
  LK_REQUIRE(lk_tensor_ndim(x) == 2 && lk_tensor_size(x, 0) <= INT32_MAX,
             "expected a matrix with at most %d rows, got shape %s", INT32_MAX,
             LK_SHAPE_TEXT(&x->layout.shape));
  LK_REQUIRE(in[1].number >= 0, "p must not be negative, got %g", in[1].number);
  int64_t rows = lk_tensor_size(x, 0);
  lk_shape pairs = {1, {rows * (rows - 1) / 2}};
  LK_AUTO lk_tensor *earlier = NULL;
  LK_AUTO lk_tensor *later = NULL;
  LK_TRY(lk_tensor_new(&pairs, LK_INT64, lk_device_cpu(), &earlier));
  LK_TRY(lk_tensor_new(&pairs, LK_INT64, lk_device_cpu(), &later));
  int64_t *first = lk_tensor_data(earlier), *second = lk_tensor_data(later);
  for (int64_t i = 0; i < rows; i++) {
    for (int64_t j = i + 1; j < rows; j++) *first++ = i, *second++ = j;
  }
  LK_TRY(lk_index(x, 0, earlier, &earlier));
  LK_TRY(lk_index(x, 0, later, &later));
  LK_TRY(lk_pairwise_distance(earlier, later, in[1].number, 0, false, &later));
  return lk_to_dtype(later, x->dtype, &out->tensor);
}
