#include "ops/softmax.h"

#include "autograd/graph.h"
#include "kernels/softmax.h"
#include "ops/copy.h"
#include "ops/view.h"
#include "tensor/copy.h"

static lk_kernel forward_kernel = {.name = "softmax"}, backward_kernel = {.name = "softmax_backward"};

static lk_status run_rows(lk_kernel *kernel, bool logarithm, lk_tensor *input, lk_tensor *grad,
                          lk_tensor **out) {
  lk_device *device = input->storage->device;
  lk_dtype dtype = lk_kernel_dtype(kernel, device, input->dtype);
  LK_AUTO lk_tensor *dense = NULL;
  LK_AUTO lk_tensor *dense_grad = NULL;
  LK_TRY(lk_tensor_dense(input, dtype, &dense));
  if (grad) LK_TRY(lk_tensor_dense(grad, dtype, &dense_grad));
  LK_TRY(lk_tensor_new_like(dense, out));
  if (input->numel > 0) {
    int64_t columns = lk_tensor_ndim(input) ? lk_tensor_size(input, lk_tensor_ndim(input) - 1) : 1;
    lk_softmax_arguments arguments = {.rows = input->numel / columns,
                                      .columns = columns,
                                      .logarithm = logarithm,
                                      .input = lk_tensor_data(dense),
                                      .grad = grad ? lk_tensor_data(dense_grad) : NULL,
                                      .output = lk_tensor_data(*out)};
    LK_TRY(lk_kernel_run(kernel, device, dtype, &arguments));
  }
  return lk_tensor_cast(out, input->dtype);
}

static lk_status softmax_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  return run_rows(&backward_kernel, *(bool *)node->state, node->saved[0], grad[0], &into[0]);
}

static lk_status over_last_dim(lk_tensor *x, bool logarithm, lk_tensor **out) {
  static const lk_node_type type = {"softmax", sizeof(bool), .backward = softmax_backward};
  LK_AUTO lk_tensor *y = NULL;
  lk_node *node = NULL;
  LK_TRY(run_rows(&forward_kernel, logarithm, x, NULL, &y));
  LK_TRY(lk_node_record(&type, &x, 1, y, &node));
  if (node) {
    *(bool *)node->state = logarithm;
    if (logarithm) node->name = "log_softmax";
    LK_TRY(lk_node_save(node, 0, y));
  }
  return lk_tensor_move(&y, out);
}

static lk_status over_dim(lk_tensor *x, int64_t dim, bool logarithm, lk_tensor **out) {
  int along = 0;
  LK_TRY(lk_tensor_check_floating(x));
  LK_TRY(lk_shape_dim(&x->layout.shape, dim, &along));
  if (along >= lk_tensor_ndim(x) - 1) return over_last_dim(x, logarithm, out);
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_transpose(x, along, -1, &y));
  LK_TRY(over_last_dim(y, logarithm, &y));
  LK_TRY(lk_transpose(y, along, -1, &y));
  return lk_contiguous(y, out);
}

lk_status lk_softmax(lk_tensor *x, int64_t dim, lk_tensor **out) { return over_dim(x, dim, false, out); }

lk_status lk_log_softmax(lk_tensor *x, int64_t dim, lk_tensor **out) { return over_dim(x, dim, true, out); }

static lk_status call_softmax_op(bool logarithm, const lk_value *in, lk_results *out) {
  LK_AUTO lk_tensor *x = lk_tensor_retain(in[0].tensor);
  if (in[2].given) LK_TRY(lk_to(x, in[2].dtype, x->storage->device, &x));
  return over_dim(x, in[1].index, logarithm, &out->tensor);
}

LK_OP(softmax, "tensor x, index dim, dtype? dtype -> tensor", "Exponentials, scaled to sum to 1 along dim.") {
  return call_softmax_op(false, in, out);
}

LK_OP(log_softmax, "tensor x, index dim, dtype? dtype -> tensor",
      "The logarithm of softmax, computed stably.") {
  return call_softmax_op(true, in, out);
}
