#include "ops/matmul.h"

#include "autograd/differentiable.h"
#include "ops/epilogue.h"
#include "ops/op.h"
#include "ops/view.h"
#include "tensor/copy.h"

static int64_t size_from_end(const lk_tensor *x, int back) {
  return lk_tensor_size(x, lk_tensor_ndim(x) - back);
}

/* The state says whether b was transposed, as a linear layer's weight is. */
static lk_status product_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  bool transposed = *(bool *)node->state;
  lk_tensor *a = node->saved[0], *b = node->saved[1], *g = grad[0];
  LK_TRY(lk_multiply_for_input(node, 0, (lk_factor){g, false}, (lk_factor){b, !transposed}, into));
  return lk_weight_gradients(node, (lk_factor){transposed ? g : a, true},
                             (lk_factor){transposed ? a : g, false}, into);
}

static lk_status product(lk_tensor *a, lk_factor b, lk_tensor *bias, lk_tensor **out);

lk_status lk_product_gradients(const lk_node *node, lk_tensor *a, lk_factor b, lk_tensor *grad,
                               lk_tensor **into) {
  if (lk_node_wants(node, 0)) LK_TRY(product(grad, (lk_factor){b.tensor, !b.transposed}, NULL, &into[0]));
  if (lk_node_wants(node, 1)) {
    LK_AUTO lk_tensor *left = NULL;
    LK_TRY(lk_transpose(b.transposed ? grad : a, -2, -1, &left));
    LK_TRY(product(left, (lk_factor){b.transposed ? a : grad, false}, NULL, &into[1]));
  }
  return lk_node_wants(node, 2) ? lk_tensor_share(grad, &into[2]) : LK_OK;
}

static lk_status product_differentiable(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  LK_AUTO lk_tensor *a = NULL;
  LK_AUTO lk_tensor *b = NULL;
  LK_TRY(lk_node_input(node, 0, node->saved[0], &a));
  LK_TRY(lk_node_input(node, 1, node->saved[1], &b));
  return lk_product_gradients(node, a, (lk_factor){b, *(bool *)node->state}, grad[0], into);
}

lk_status lk_record_product(lk_tensor *a, lk_factor b, lk_tensor *bias, lk_tensor *result) {
  static const lk_node_type type = {"matmul", sizeof(bool), .backward = product_backward,
                                    .differentiable_backward = product_differentiable};
  lk_node *node = NULL;
  LK_TRY(lk_node_record(&type, (lk_tensor *[]){a, b.tensor, bias}, 3, result, &node));
  if (!node) return LK_OK;
  *(bool *)node->state = b.transposed;
  if (b.transposed) node->name = "linear";
  lk_widen_weight_gradients(node, a, b.tensor);
  if (node->inputs[1].node) LK_TRY(lk_node_save(node, 0, a));
  return node->inputs[0].node ? lk_node_save(node, 1, b.tensor) : LK_OK;
}

static lk_status product(lk_tensor *a, lk_factor b, lk_tensor *bias, lk_tensor **out) {
  LK_AUTO lk_tensor *c = NULL;
  LK_TRY(lk_multiply((lk_factor){a, false}, b, bias, &c));
  LK_TRY(lk_tensor_cast(&c, a->dtype));
  LK_TRY(lk_record_product(a, b, bias, c));
  return lk_tensor_move(&c, out);
}

/* With one matrix on the right, every row of `a` joins a single large product. */
static lk_status product_of_rows(lk_tensor *a, lk_factor b, lk_tensor *bias, lk_tensor **out) {
  lk_shape shape = a->layout.shape;
  if (shape.ndim == 2) return product(a, b, bias, out);
  LK_AUTO lk_tensor *rows = NULL;
  LK_TRY(lk_reshape(a, &(lk_shape){2, {lk_shape_product(&shape, 0, shape.ndim - 1), size_from_end(a, 1)}},
                    &rows));
  LK_TRY(product(rows, b, bias, &rows));
  shape.size[shape.ndim - 1] = size_from_end(rows, 1);
  return lk_reshape(rows, &shape, out);
}

static lk_status check_pair(const lk_tensor *a, const lk_tensor *b) {
  LK_TRY(lk_tensor_check_same_device(a, b));
  LK_REQUIRE(a->dtype == b->dtype, "the tensors have different dtypes, %s and %s; convert one with :to",
             lk_dtype_name(a->dtype), lk_dtype_name(b->dtype));
  LK_REQUIRE(a->dtype != LK_BOOL, "bool tensors cannot be multiplied as matrices");
  return LK_OK;
}

lk_status lk_matmul(lk_tensor *a, lk_tensor *b, lk_tensor **out) {
  LK_TRY(check_pair(a, b));
  bool a_is_vector = lk_tensor_ndim(a) == 1, b_is_vector = lk_tensor_ndim(b) == 1;
  const lk_shape *left = &a->layout.shape, *right = &b->layout.shape;
  LK_REQUIRE(left->ndim > 0 && right->ndim > 0,
             "shapes %s and %s cannot be multiplied: a scalar is no matrix", LK_SHAPE_TEXT(left),
             LK_SHAPE_TEXT(right));
  int64_t columns = size_from_end(a, 1), rows = size_from_end(b, b_is_vector ? 1 : 2);
  LK_REQUIRE(columns == rows, "shapes %s and %s cannot be multiplied: the inner sizes %lld and %lld differ",
             LK_SHAPE_TEXT(left), LK_SHAPE_TEXT(right), (long long)columns, (long long)rows);

  LK_AUTO lk_tensor *matrix = NULL;
  LK_AUTO lk_tensor *c = NULL;
  if (b_is_vector) {
    LK_TRY(lk_unsqueeze(b, 1, &matrix));
    LK_TRY(product_of_rows(a, (lk_factor){matrix, false}, NULL, &c));
    return lk_squeeze(c, &(lk_dims){1, {-1}}, out);
  }
  if (right->ndim == 2) return product_of_rows(a, (lk_factor){b, false}, NULL, out);
  if (!a_is_vector) return product(a, (lk_factor){b, false}, NULL, out);
  LK_TRY(lk_unsqueeze(a, 0, &matrix));
  LK_TRY(product(matrix, (lk_factor){b, false}, NULL, &c));
  return lk_squeeze(c, &(lk_dims){1, {-2}}, out);
}

lk_status lk_check_linear(const lk_tensor *x, const lk_tensor *weight, const lk_tensor *bias) {
  LK_TRY(check_pair(x, weight));
  const lk_shape *shape = &weight->layout.shape;
  LK_REQUIRE(shape->ndim == 2, "the weight must have shape [out_features, in_features], got %s",
             LK_SHAPE_TEXT(shape));
  LK_REQUIRE(lk_tensor_ndim(x) > 0 && size_from_end(x, 1) == shape->size[1],
             "the input has shape %s, but a weight of shape %s needs its last size to be %lld",
             LK_SHAPE_TEXT(&x->layout.shape), LK_SHAPE_TEXT(shape), (long long)shape->size[1]);
  if (bias) {
    LK_TRY(check_pair(weight, bias));
    LK_REQUIRE(lk_tensor_ndim(bias) == 1 && bias->numel == shape->size[0],
               "the bias has shape %s, but a weight of shape %s needs [%lld]",
               LK_SHAPE_TEXT(&bias->layout.shape), LK_SHAPE_TEXT(shape), (long long)shape->size[0]);
  }
  return LK_OK;
}

lk_status lk_linear(lk_tensor *x, lk_tensor *weight, lk_tensor *bias, lk_tensor **out) {
  LK_TRY(lk_check_linear(x, weight, bias));
  return product_of_rows(x, (lk_factor){weight, true}, bias, out);
}

LK_OP(matmul, "tensor a, tensor b -> tensor",
      "The matrix product. Leading dimensions are a batch, and broadcast.") {
  return lk_matmul(in[0].tensor, in[1].tensor, &out->tensor);
}

LK_FUNCTIONAL_OP(linear, "tensor x, tensor weight, tensor? bias -> tensor",
                 "x times the transpose of weight, plus bias.") {
  return lk_linear(in[0].tensor, in[1].tensor, in[2].tensor, &out->tensor);
}
