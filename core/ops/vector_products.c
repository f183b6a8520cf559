/* These products of vectors and blocks are made of matmul and element-wise ops. */
#include "ops/elementwise.h"
#include "ops/join.h"
#include "ops/matmul.h"
#include "ops/slice.h"
#include "ops/view.h"
#include "ops/widen.h"

LK_OP(inner, "tensor a, tensor b -> tensor",
      "dot of each vector along the last dimension of a with each of b.") {
  lk_tensor *a = in[0].tensor, *b = in[1].tensor;
  int last = lk_tensor_ndim(b) - 1;
  if (last < 0 || lk_tensor_ndim(a) == 0) return LK_APPLY(mul, &out->tensor, in[0].operand, in[1].operand);
  lk_shape shape = a->layout.shape;
  LK_REQUIRE(shape.size[--shape.ndim] == lk_tensor_size(b, last),
             "the last dimensions of shapes %s and %s differ", LK_SHAPE_TEXT(&a->layout.shape),
             LK_SHAPE_TEXT(&b->layout.shape));
  for (int dim = 0; dim < last; dim++) LK_TRY(lk_shape_insert(&shape, shape.ndim, lk_tensor_size(b, dim)));
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_reshape(b, &(lk_shape){2, {lk_shape_product(&b->layout.shape, 0, last), lk_tensor_size(b, last)}},
                    &y));
  LK_TRY(lk_transpose(y, 0, 1, &y));
  LK_TRY(lk_matmul(a, y, &y));
  return lk_reshape(y, &shape, &out->tensor);
}

static int64_t size_from_end(const lk_tensor *x, int back) {
  return back <= lk_tensor_ndim(x) ? lk_tensor_size(x, lk_tensor_ndim(x) - back) : 1;
}

/* The dimensions of a and b alternate in a broadcast product, and each pair is then joined. */
LK_OP(kron, "tensor a, tensor b -> tensor",
      "The Kronecker product: a copy of b for each element of a, times that element.") {
  lk_tensor *a = in[0].tensor, *b = in[1].tensor;
  lk_shape outer = {0}, inner = {0}, joined = {0};
  for (int back = LK_MAX(lk_tensor_ndim(a), lk_tensor_ndim(b)); back > 0; back--) {
    int64_t blocks = size_from_end(a, back), block = size_from_end(b, back);
    LK_REQUIRE(!__builtin_mul_overflow(blocks, block, &joined.size[joined.ndim++]),
               "the result is too large");
    for (int half = 0; half < 2; half++) {
      LK_TRY(lk_shape_insert(&outer, outer.ndim, half ? 1 : blocks));
      LK_TRY(lk_shape_insert(&inner, inner.ndim, half ? block : 1));
    }
  }
  LK_AUTO lk_tensor *factors = NULL;
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_reshape(a, &outer, &factors));
  LK_TRY(lk_reshape(b, &inner, &y));
  LK_TRY(LK_APPLY(mul, &y, LK_TENSOR(factors), LK_TENSOR(y)));
  return lk_reshape(y, &joined, &out->tensor);
}

/* Gives a[i] * b[j] along `dim`. */
static lk_status component_product(lk_tensor *a, lk_tensor *b, int dim, int i, int j, lk_tensor **out) {
  LK_AUTO lk_tensor *factor = NULL;
  LK_TRY(lk_select(a, dim, i % 3, &factor));
  LK_TRY(lk_select(b, dim, j % 3, out));
  return LK_APPLY(mul, out, LK_TENSOR(factor), LK_TENSOR(*out));
}

LK_OP(cross, "tensor a, tensor b, index? dim -> tensor",
      "The cross products along dim, by default the first of size 3.") {
  LK_AUTO lk_tensor *a = lk_tensor_retain(in[0].tensor);
  LK_AUTO lk_tensor *b = lk_tensor_retain(in[1].tensor);
  lk_dtype dtype = lk_dtype_promote(a->dtype, b->dtype);
  int dim = 0;
  LK_REQUIRE(dtype != LK_BOOL, "bool values cannot be subtracted; convert them with :to");
  if (in[2].given) LK_TRY(lk_shape_real_dim(&a->layout.shape, in[2].index, &dim));
  while (!in[2].given && dim < lk_tensor_ndim(a) && lk_tensor_size(a, dim) != 3) dim++;
  LK_REQUIRE(dim < lk_tensor_ndim(a) && lk_tensor_ndim(a) == lk_tensor_ndim(b) &&
                 lk_tensor_size(a, dim) == 3 && lk_tensor_size(b, dim) == 3,
             "shapes %s and %s need as many dimensions, and a size of 3 along dim",
             LK_SHAPE_TEXT(&a->layout.shape), LK_SHAPE_TEXT(&b->layout.shape));
  LK_TRY(lk_cast(a, lk_dtype_widened(dtype), &a));
  LK_TRY(lk_cast(b, lk_dtype_widened(dtype), &b));
  LK_AUTO_LIST lk_tensor_list components = {0};
  LK_AUTO lk_tensor *reversed = NULL;
  LK_TRY(lk_tensor_list_new(3, &components));
  for (int i = 0; i < 3; i++) {
    lk_tensor **component = &components.items[i];
    LK_TRY(component_product(a, b, dim, i + 1, i + 2, component));
    LK_TRY(component_product(a, b, dim, i + 2, i + 1, &reversed));
    LK_TRY(LK_APPLY(sub, component, LK_TENSOR(*component), LK_TENSOR(reversed)));
  }
  LK_TRY(lk_stack(&components, dim, &out->tensor));
  return lk_cast(out->tensor, dtype, &out->tensor);
}
