#include "ops/softmax.h"

#include "autograd/differentiable.h"
#include "kernels/softmax.h"
#include "ops/copy.h"
#include "ops/elementwise.h"
#include "ops/reduce.h"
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

/* The gradient is h - p * sum(h), where p is the softmax and h is grad * p, or grad for the logarithm. */
static lk_status softmax_differentiable(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  lk_dtype dtype = lk_dtype_widened(grad[0]->dtype);
  LK_AUTO lk_tensor *p = NULL;
  LK_AUTO lk_tensor *h = NULL;
  LK_AUTO lk_tensor *shares = NULL;
  LK_TRY(lk_node_output(node, 0, node->saved[0], &p));
  LK_TRY(lk_to(p, dtype, p->storage->device, &p));
  LK_TRY(lk_to(grad[0], dtype, p->storage->device, &h));
  LK_TRY(*(bool *)node->state ? LK_APPLY(exp, &p, LK_TENSOR(p))
                              : LK_APPLY(mul, &h, LK_TENSOR(h), LK_TENSOR(p)));
  LK_TRY(lk_sum(h, &(lk_dims){1, {-1}}, true, &shares));
  LK_TRY(LK_APPLY(mul, &shares, LK_TENSOR(p), LK_TENSOR(shares)));
  return LK_APPLY(sub, &into[0], LK_TENSOR(h), LK_TENSOR(shares));
}

static lk_status over_last_dim(lk_tensor *x, bool logarithm, lk_tensor **out) {
  static const lk_node_type type = {"softmax", sizeof(bool), .backward = softmax_backward,
                                    .differentiable_backward = softmax_differentiable};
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
