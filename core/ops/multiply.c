#include "ops/multiply.h"

#include "kernels/matmul.h"
#include "tensor/copy.h"

static lk_kernel matmul_kernel = {.name = "matmul"};

static int64_t size_from_end(const lk_tensor *x, int back) {
  return lk_tensor_size(x, lk_tensor_ndim(x) - back);
}

static lk_dtype product_dtype(const lk_tensor *x) {
  return lk_kernel_dtype(&matmul_kernel, x->storage->device, x->dtype);
}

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

static lk_status prepare(lk_factor side, const lk_shape *batch, lk_tensor **copy, lk_matrix *out) {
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
static lk_status multiply_into(lk_tensor *c, lk_factor a, lk_factor b, lk_tensor *bias, bool accumulate) {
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

lk_status lk_multiply(lk_factor a, lk_factor b, lk_tensor *bias, lk_tensor **out) {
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

lk_status lk_multiply_for_input(lk_node *node, int input, lk_factor a, lk_factor b, lk_tensor **into) {
  if (!lk_node_wants(node, input)) return LK_OK;
  if (node->outputs[0].shape.ndim > 2) return lk_multiply(a, b, NULL, &into[input]);
  bool accumulate = false;
  LK_TRY(lk_node_gradient_buffer(node, input, product_dtype(a.tensor), a.tensor->storage->device,
                                 &into[input], &accumulate));
  return multiply_into(into[input], a, b, NULL, accumulate);
}
