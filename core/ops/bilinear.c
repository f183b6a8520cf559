#include "ops/layer_steps.h"
#include "ops/matmul.h"
#include "ops/view.h"

LK_FUNCTIONAL_OP(bilinear, "tensor x1, tensor x2, tensor weight, tensor? bias -> tensor",
                 "x1' A x2 plus a bias, for each matrix A of a weight of shape [out, in1, in2].") {
  lk_shape a = in[0].tensor->layout.shape, b = in[1].tensor->layout.shape;
  const lk_shape *weight = &in[2].tensor->layout.shape;
  bool fits = weight->ndim == 3 && a.ndim > 0 && a.ndim == b.ndim && a.size[a.ndim - 1] == weight->size[1] &&
              b.size[b.ndim - 1] == weight->size[2];
  for (int dim = 0; fits && dim < a.ndim - 1; dim++) fits = a.size[dim] == b.size[dim];
  LK_REQUIRE(
      fits,
      "expected shapes [..., in1] and [..., in2] and a weight of shape [out, in1, in2], got %s, %s and %s",
      LK_SHAPE_TEXT(&a), LK_SHAPE_TEXT(&b), LK_SHAPE_TEXT(weight));
  LK_REQUIRE(!in[3].given || lk_shape_equal(&in[3].tensor->layout.shape, &(lk_shape){1, {weight->size[0]}}),
             "bias must have shape [%lld], got %s", (long long)weight->size[0],
             LK_SHAPE_TEXT(&in[3].tensor->layout.shape));
  LK_AUTO lk_tensor *y = NULL;
  LK_AUTO lk_tensor *column = NULL;
  LK_TRY(lk_flatten(in[2].tensor, 0, 1, &y));
  LK_TRY(lk_linear(in[1].tensor, y, NULL, &y));
  LK_TRY(lk_shape_insert(&a, a.ndim - 1, weight->size[0]));
  LK_TRY(lk_reshape(y, &a, &y));
  LK_TRY(lk_unsqueeze(in[0].tensor, -1, &column));
  LK_TRY(lk_matmul(y, column, &y));
  LK_TRY(lk_squeeze(y, &(lk_dims){1, {-1}}, &y));
  return in[3].given ? LK_APPLY(add, &out->tensor, LK_TENSOR(y), in[3].operand)
                     : lk_tensor_move(&y, &out->tensor);
}
