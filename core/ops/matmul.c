#include "ops/matmul.h"

#include "autograd/graph.h"
#include "kernels/matmul.h"
#include "ops/view.h"
#include "tensor/copy.h"
#include "tensor/reduce.h"

static lk_kernel matmul_kernel = {.name = "matmul"};

static int64_t size_from_end(const lk_tensor *x, int back) {
  return lk_tensor_size(x, lk_tensor_ndim(x) - back);
}

static lk_dtype product_dtype(const lk_tensor *x) {
  return lk_kernel_dtype(&matmul_kernel, x->storage->device, x->dtype);
}

/* A factor is a matrix or a batch of them, as one side of a product. */
typedef struct factor {
  lk_tensor *tensor;
  bool transposed;
} factor;

static bool find_batch_stride(const lk_tensor *x, const lk_shape *batch, int64_t *out) {
  lk_layout matrices = x->layout, folded;
  matrices.shape.ndim -= 2;
  matrices = lk_layout_expand(&matrices, batch);
  if (!lk_layout_reshape(&matrices, &(lk_shape){1, {lk_shape_product(batch, 0, batch->ndim)}}, &folded))
    return false;
  *out = lk_shape_product(batch, 0, batch->ndim) > 1 ? folded.stride[0] : 0;
  return true;
}

/* Describes a factor to the kernel where its strides allow that. */
static bool describe(const lk_tensor *x, const lk_shape *batch, lk_matrix *out) {
  int64_t rows = size_from_end(x, 2), columns = size_from_end(x, 1);
  *out = (lk_matrix){.data = lk_tensor_data(x)};
  if (batch->ndim > 0 && !find_batch_stride(x, batch, &out->batch_stride)) return false;
  const int64_t *strides = x->layout.stride + lk_tensor_ndim(x) - 2;
  int64_t row_stride = strides[0], column_stride = strides[1];
  if ((columns == 1 || column_stride == 1) && (rows == 1 || row_stride >= columns)) {
    out->leading = rows == 1 ? columns : row_stride;
    return true;
  }
  out->transposed = true;
  out->leading = columns == 1 ? rows : column_stride;
  return (rows == 1 || row_stride == 1) && out->leading >= rows;
}

static lk_status prepare(factor side, const lk_shape *batch, lk_tensor **copy, lk_matrix *out) {
  lk_tensor *x = side.tensor;
  lk_dtype dtype = product_dtype(x);
  if (x->dtype != dtype || !describe(x, batch, out)) {
    lk_shape shape = *batch;
    shape.size[shape.ndim++] = size_from_end(x, 2);
    shape.size[shape.ndim++] = size_from_end(x, 1);
    LK_TRY(lk_tensor_new(&shape, dtype, x->storage->device, copy));
    LK_TRY(lk_tensor_copy(*copy, x));
    describe(*copy, batch, out);
  }
  out->transposed ^= side.transposed;
  return LK_OK;
}

/* Fills a dense `c` of the product's dtype, whose leading dimensions are the batch. */
static lk_status multiply_into(lk_tensor *c, factor a, factor b, lk_tensor *bias, bool accumulate) {
  lk_shape batch = c->layout.shape;
  batch.ndim -= 2;
  lk_matmul_arguments arguments = {.batch = lk_shape_product(&batch, 0, batch.ndim),
                                   .m = size_from_end(c, 2),
                                   .n = size_from_end(c, 1),
                                   .k = size_from_end(a.tensor, a.transposed ? 2 : 1),
                                   .c = lk_tensor_data(c),
                                   .accumulate = accumulate};
  if (c->numel == 0 || (arguments.k == 0 && accumulate)) return LK_OK;
  if (arguments.k == 0) return bias ? lk_tensor_copy(c, bias) : lk_tensor_fill(c, lk_scalar_integer(0));
  LK_AUTO lk_tensor *a_copy = NULL;
  LK_AUTO lk_tensor *b_copy = NULL;
  LK_AUTO lk_tensor *dense_bias = NULL;
  LK_TRY(prepare(a, &batch, &a_copy, &arguments.a));
  LK_TRY(prepare(b, &batch, &b_copy, &arguments.b));
  if (bias) LK_TRY(lk_tensor_dense(bias, c->dtype, &dense_bias));
  if (bias) arguments.bias = lk_tensor_data(dense_bias);
  return lk_kernel_run(&matmul_kernel, c->storage->device, c->dtype, &arguments);
}

static lk_status multiply(factor a, factor b, lk_tensor *bias, lk_tensor **out) {
  lk_shape a_batch = a.tensor->layout.shape, b_batch = b.tensor->layout.shape, shape;
  a_batch.ndim -= 2;
  b_batch.ndim -= 2;
  LK_REQUIRE(lk_shape_broadcast(&a_batch, &b_batch, &shape) == LK_OK,
             "the batch dimensions of shapes %s and %s do not broadcast",
             LK_SHAPE_TEXT(&a.tensor->layout.shape), LK_SHAPE_TEXT(&b.tensor->layout.shape));
  shape.size[shape.ndim++] = size_from_end(a.tensor, a.transposed ? 1 : 2);
  shape.size[shape.ndim++] = size_from_end(b.tensor, b.transposed ? 2 : 1);
  LK_TRY(lk_tensor_new(&shape, product_dtype(a.tensor), a.tensor->storage->device, out));
  return multiply_into(*out, a, b, bias, false);
}

/* The gradient of an input is the product of a and b. Unless the engine has to sum it over a broadcast batch,
 * it is written where it will stay. */
static lk_status input_gradient(lk_node *node, int input, factor a, factor b, lk_tensor **into) {
  if (!lk_node_wants(node, input)) return LK_OK;
  if (node->outputs[0].shape.ndim > 2) return multiply(a, b, NULL, &into[input]);
  bool accumulate = false;
  LK_TRY(lk_node_gradient_buffer(node, input, product_dtype(a.tensor), a.tensor->storage->device,
                                 &into[input], &accumulate));
  return multiply_into(into[input], a, b, NULL, accumulate);
}

/* The state says whether b was transposed, as a linear layer's weight is. */
static lk_status product_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  bool transposed = *(bool *)node->state;
  lk_tensor *a = node->saved[0], *b = node->saved[1], *g = grad[0];
  LK_TRY(input_gradient(node, 0, (factor){g, false}, (factor){b, !transposed}, into));
  LK_TRY(
      input_gradient(node, 1, (factor){transposed ? g : a, true}, (factor){transposed ? a : g, false}, into));
  return lk_node_wants(node, 2) ? lk_tensor_share(g, &into[2]) : LK_OK;
}

static lk_status product(lk_tensor *a, factor b, lk_tensor *bias, lk_tensor **out) {
  static const lk_node_type type = {"matmul", sizeof(bool), .backward = product_backward};
  LK_AUTO lk_tensor *c = NULL;
  lk_node *node = NULL;
  LK_TRY(multiply((factor){a, false}, b, bias, &c));
  LK_TRY(lk_tensor_cast(&c, a->dtype));
  LK_TRY(lk_node_record(&type, (lk_tensor *[]){a, b.tensor, bias}, 3, c, &node));
  if (node) {
    *(bool *)node->state = b.transposed;
    if (b.transposed) node->name = "linear";
    if (node->inputs[1].node) LK_TRY(lk_node_save(node, 0, a));
    if (node->inputs[0].node) LK_TRY(lk_node_save(node, 1, b.tensor));
  }
  return lk_tensor_move(&c, out);
}

/* With one matrix on the right, every row of `a` joins a single large product. */
static lk_status product_of_rows(lk_tensor *a, factor b, lk_tensor *bias, lk_tensor **out) {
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
    LK_TRY(product_of_rows(a, (factor){matrix, false}, NULL, &c));
    return lk_squeeze(c, &(lk_dims){1, {-1}}, out);
  }
  if (right->ndim == 2) return product_of_rows(a, (factor){b, false}, NULL, out);
  if (!a_is_vector) return product(a, (factor){b, false}, NULL, out);
  LK_TRY(lk_unsqueeze(a, 0, &matrix));
  LK_TRY(product(matrix, (factor){b, false}, NULL, &c));
  return lk_squeeze(c, &(lk_dims){1, {-2}}, out);
}

lk_status lk_linear(lk_tensor *x, lk_tensor *weight, lk_tensor *bias, lk_tensor **out) {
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
  return product_of_rows(x, (factor){weight, true}, bias, out);
}

LK_OP(matmul, "tensor a, tensor b -> tensor",
      "The matrix product. Leading dimensions are a batch, and broadcast.") {
  return lk_matmul(in[0].tensor, in[1].tensor, &out->tensor);
}

LK_FUNCTIONAL_OP(linear, "tensor x, tensor weight, tensor? bias -> tensor",
                 "x times the transpose of weight, plus bias.") {
  return lk_linear(in[0].tensor, in[1].tensor, in[2].tensor, &out->tensor);
}
