/* These products accept only particular shapes, or add a term. They are made of matmul and element-wise ops.
 */
#include "ops/compose.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "ops/view.h"
#include "tensor/layout.h"

static lk_status check_factors(const lk_tensor *a, const lk_tensor *b, int ndim) {
  LK_REQUIRE(lk_tensor_ndim(a) == ndim && lk_tensor_ndim(b) == ndim &&
                 (ndim < 3 || lk_tensor_size(a, 0) == lk_tensor_size(b, 0)),
             "expected %d dimensions and no broadcasting, got shapes %s and %s; use matmul", ndim,
             LK_SHAPE_TEXT(&a->layout.shape), LK_SHAPE_TEXT(&b->layout.shape));
  return LK_OK;
}

static lk_status multiply(lk_tensor *a, lk_tensor *b, int ndim, lk_tensor **out) {
  LK_TRY(check_factors(a, b, ndim));
  return lk_matmul(a, b, out);
}

LK_OP(dot, "tensor a, tensor b -> tensor", "The inner product of two vectors.") {
  return multiply(in[0].tensor, in[1].tensor, 1, &out->tensor);
}

LK_OP(mm, "tensor a, tensor b -> tensor", "The product of two matrices.") {
  return multiply(in[0].tensor, in[1].tensor, 2, &out->tensor);
}

LK_OP(bmm, "tensor a, tensor b -> tensor", "The products of two batches of matrices.") {
  return multiply(in[0].tensor, in[1].tensor, 3, &out->tensor);
}

static lk_status outer(lk_tensor *a, lk_tensor *b, lk_tensor **out) {
  LK_REQUIRE(lk_tensor_ndim(a) == 1 && lk_tensor_ndim(b) == 1, "expected two vectors, got shapes %s and %s",
             LK_SHAPE_TEXT(&a->layout.shape), LK_SHAPE_TEXT(&b->layout.shape));
  LK_TRY(lk_unsqueeze(a, 1, out));
  return LK_APPLY(mul, out, LK_TENSOR(*out), LK_TENSOR(b));
}

LK_OP(outer, "tensor a, tensor b -> tensor", "Each element of one vector times each of another.") {
  return outer(in[0].tensor, in[1].tensor, &out->tensor);
}

static lk_status mv(lk_tensor *matrix, lk_tensor *vector, lk_tensor **out) {
  LK_REQUIRE(lk_tensor_ndim(matrix) == 2 && lk_tensor_ndim(vector) == 1,
             "expected a matrix and a vector, got shapes %s and %s; use matmul",
             LK_SHAPE_TEXT(&matrix->layout.shape), LK_SHAPE_TEXT(&vector->layout.shape));
  return lk_matmul(matrix, vector, out);
}

LK_OP(mv, "tensor a, tensor b -> tensor", "The product of a matrix and a vector.") {
  return mv(in[0].tensor, in[1].tensor, &out->tensor);
}

/* With a beta of 0, x may hold anything, even NaN. It then gets a gradient of zeros. */
static lk_status scale_term(lk_tensor *x, double beta, lk_tensor **out) {
  lk_operand factor;
  LK_TRY(lk_coefficient("beta", beta, x->dtype, &factor));
  if (beta == 0) return LK_APPLY(where, out, LK_NUMBER(lk_scalar_bool(false)), LK_TENSOR(x), factor);
  return beta == 1 ? lk_tensor_share(x, out) : LK_APPLY(mul, out, LK_TENSOR(x), factor);
}

/* Replaces a product with beta * x + alpha * product. */
static lk_status add_term(const lk_value *in, lk_tensor **product) {
  lk_tensor *x = in[0].tensor;
  lk_operand alpha;
  LK_AUTO lk_tensor *term = NULL;
  LK_REQUIRE(x->dtype == (*product)->dtype,
             "the tensors have different dtypes, %s and %s; convert one with :to", lk_dtype_name(x->dtype),
             lk_dtype_name((*product)->dtype));
  LK_REQUIRE(lk_shape_expands_to(&x->layout.shape, &(*product)->layout.shape),
             "shape %s does not expand to the product's shape %s", LK_SHAPE_TEXT(&x->layout.shape),
             LK_SHAPE_TEXT(&(*product)->layout.shape));
  LK_TRY(lk_coefficient("alpha", in[4].number, x->dtype, &alpha));
  LK_TRY(scale_term(x, in[3].number, &term));
  return LK_APPLY(add_scaled, product, LK_TENSOR(term), LK_TENSOR(*product), alpha);
}

static lk_status add_product(const lk_value *in, int ndim, lk_tensor **out) {
  lk_tensor *x = in[0].tensor, *a = in[1].tensor, *b = in[2].tensor;
  LK_TRY(check_factors(a, b, ndim));
  bool is_layer = ndim == 2 && in[3].number == 1 && in[4].number == 1 && lk_tensor_ndim(x) == 1 &&
                  x->dtype == a->dtype && x->numel == lk_tensor_size(b, 1) &&
                  lk_tensor_size(a, 1) == lk_tensor_size(b, 0);
  if (is_layer) { /* The product's kernel can add a bias. */
    LK_AUTO lk_tensor *weight = NULL;
    LK_TRY(lk_transpose(b, 0, 1, &weight));
    return lk_linear(a, weight, x, out);
  }
  LK_TRY(lk_matmul(a, b, out));
  return add_term(in, out);
}

#define SCALES ", *, number beta = 1, number alpha = 1 -> tensor"

LK_OP_AND_IN_PLACE(addmm, "tensor x, tensor mat1, tensor mat2" SCALES, "beta * x + alpha * mm(mat1, mat2).") {
  return add_product(in, 2, &out->tensor);
}

LK_OP_AND_IN_PLACE(baddbmm, "tensor x, tensor batch1, tensor batch2" SCALES,
                   "beta * x + alpha * bmm(batch1, batch2).") {
  return add_product(in, 3, &out->tensor);
}

LK_OP_AND_IN_PLACE(addbmm, "tensor x, tensor batch1, tensor batch2" SCALES,
                   "beta * x + alpha * the sum over the batch of bmm(batch1, batch2).") {
  LK_AUTO lk_tensor *rows = NULL;
  LK_AUTO lk_tensor *columns = NULL;
  LK_TRY(check_factors(in[1].tensor, in[2].tensor, 3));
  LK_REQUIRE(lk_tensor_size(in[1].tensor, 2) == lk_tensor_size(in[2].tensor, 1),
             "shapes %s and %s cannot be multiplied", LK_SHAPE_TEXT(&in[1].tensor->layout.shape),
             LK_SHAPE_TEXT(&in[2].tensor->layout.shape));
  LK_TRY(lk_transpose(in[1].tensor, 0, 1, &rows));
  LK_TRY(lk_flatten(rows, 1, 2, &rows));
  LK_TRY(lk_flatten(in[2].tensor, 0, 1, &columns));
  LK_TRY(lk_matmul(rows, columns, &out->tensor));
  return add_term(in, &out->tensor);
}

LK_OP_AND_IN_PLACE(addmv, "tensor x, tensor mat, tensor vec" SCALES, "beta * x + alpha * mv(mat, vec).") {
  LK_TRY(mv(in[1].tensor, in[2].tensor, &out->tensor));
  return add_term(in, &out->tensor);
}

LK_OP_AND_IN_PLACE(addr, "tensor x, tensor vec1, tensor vec2" SCALES,
                   "beta * x + alpha * outer(vec1, vec2).") {
  LK_TRY(outer(in[1].tensor, in[2].tensor, &out->tensor));
  return add_term(in, &out->tensor);
}
