#include "ops/scan.h"

#include "autograd/graph.h"
#include "kernels/scan.h"
#include "ops/copy.h"
#include "ops/op.h"
#include "tensor/copy.h"

static lk_kernel cumsum_kernel = {.name = "cumsum"};

/* The result has the widened dtype. */
static lk_status running_sums(lk_tensor *x, int dim, bool reversed, lk_tensor **out) {
  const lk_shape *shape = &x->layout.shape;
  LK_AUTO lk_tensor *dense = NULL;
  LK_TRY(lk_tensor_dense(x, lk_dtype_widened(x->dtype), &dense));
  LK_TRY(lk_tensor_new_like(dense, out));
  if (x->numel == 0) return LK_OK;
  lk_scan_arguments arguments = {.outer = lk_shape_product(shape, 0, dim),
                                 .size = shape->ndim > 0 ? shape->size[dim] : 1,
                                 .inner = lk_shape_product(shape, dim + 1, shape->ndim),
                                 .reversed = reversed,
                                 .input = lk_tensor_data(dense),
                                 .output = lk_tensor_data(*out)};
  return lk_kernel_run(&cumsum_kernel, x->storage->device, dense->dtype, &arguments);
}

static lk_status cumsum_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  return running_sums(grad[0], *(int *)node->state, true, &into[0]);
}

lk_status lk_cumsum(lk_tensor *x, int64_t dim, lk_tensor **out) {
  static const lk_node_type type = {"cumsum", sizeof(int), .backward = cumsum_backward};
  int along = 0;
  LK_AUTO lk_tensor *y = NULL;
  lk_node *node = NULL;
  LK_TRY(lk_shape_dim(&x->layout.shape, dim, &along));
  LK_TRY(running_sums(x, along, false, &y));
  if (lk_dtype_is_floating(x->dtype)) LK_TRY(lk_tensor_cast(&y, x->dtype));
  LK_TRY(lk_node_record(&type, &x, 1, y, &node));
  if (node) *(int *)node->state = along;
  return lk_tensor_move(&y, out);
}

LK_OP(cumsum, "tensor x, index dim, *, dtype? dtype -> tensor", "The running sums along dim.") {
  if (!in[2].given) return lk_cumsum(in[0].tensor, in[1].index, &out->tensor);
  lk_device *device = in[0].tensor->storage->device;
  LK_TRY(lk_to(in[0].tensor, in[2].dtype, device, &out->tensor));
  LK_TRY(lk_cumsum(out->tensor, in[1].index, &out->tensor));
  return lk_to(out->tensor, in[2].dtype, device, &out->tensor);
}
