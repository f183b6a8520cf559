#include "ops/scan.h"

#include "kernels/scan.h"
#include "ops/compose.h"
#include "ops/copy.h"
#include "ops/differentiable.h"
#include "tensor/copy.h"

static lk_kernel cumsum_kernel = {.name = "cumsum"}, cumprod_kernel = {.name = "cumprod"};

/* The result has the widened dtype. */
static lk_status scan(lk_kernel *kernel, lk_tensor *x, int dim, bool reversed, lk_tensor **out) {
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
  return lk_kernel_run(kernel, x->storage->device, dense->dtype, &arguments);
}

static lk_status sums_from_start(const lk_node *node, lk_tensor *x, lk_tensor **out) {
  return scan(&cumsum_kernel, x, *(const int *)node->state, false, out);
}

static lk_status sums_from_end(const lk_node *node, lk_tensor *x, lk_tensor **out) {
  return scan(&cumsum_kernel, x, *(const int *)node->state, true, out);
}

static lk_status cumsum_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  return sums_from_end(node, grad[0], &into[0]);
}

static lk_status cumsum_differentiable(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  return lk_node_transpose(node, sums_from_start, sums_from_end, grad[0], &into[0]);
}

lk_status lk_cumsum(lk_tensor *x, int64_t dim, lk_tensor **out) {
  static const lk_node_type type = {"cumsum", sizeof(int), .backward = cumsum_backward,
                                    .differentiable_backward = cumsum_differentiable};
  int along = 0;
  LK_AUTO lk_tensor *y = NULL;
  lk_node *node = NULL;
  LK_TRY(lk_shape_dim(&x->layout.shape, dim, &along));
  LK_TRY(scan(&cumsum_kernel, x, along, false, &y));
  if (lk_dtype_is_floating(x->dtype)) LK_TRY(lk_tensor_cast(&y, x->dtype));
  LK_TRY(lk_node_record(&type, &x, 1, y, &node));
  if (node) *(int *)node->state = along;
  return lk_tensor_move(&y, out);
}

/* Gives the sums from each position to the end of the gradient times the running products of `factors`. */
static lk_status later_terms(lk_tensor *factors, lk_tensor *grad, int dim, lk_tensor **out) {
  LK_AUTO lk_tensor *terms = NULL;
  LK_TRY(scan(&cumprod_kernel, factors, dim, false, &terms));
  LK_TRY(LK_APPLY(mul, &terms, LK_TENSOR(terms), LK_TENSOR(grad)));
  return scan(&cumsum_kernel, terms, dim, true, out);
}

/* Before the first zero, an element's gradient is the later terms divided by it. That zero's own comes from
 * the products with a one in its place. No product depends on the elements after it. */
static lk_status cumprod_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  int dim = *(int *)node->state;
  lk_tensor *x = node->saved[0];
  LK_AUTO lk_tensor *is_first_zero = NULL;
  LK_AUTO lk_tensor *zeros = NULL;
  LK_AUTO lk_tensor *mask = NULL;
  LK_AUTO lk_tensor *at_zero = NULL;
  LK_TRY(LK_APPLY(logical_not, &is_first_zero, LK_TENSOR(x)));
  LK_TRY(scan(&cumsum_kernel, is_first_zero, dim, false, &zeros));
  LK_TRY(LK_APPLY(eq, &mask, LK_TENSOR(zeros), LK_INTEGER(1)));
  LK_TRY(LK_APPLY(logical_and, &is_first_zero, LK_TENSOR(is_first_zero), LK_TENSOR(mask)));
  LK_TRY(LK_APPLY(where, &mask, LK_TENSOR(is_first_zero), LK_INTEGER(1), LK_TENSOR(x)));
  LK_TRY(later_terms(mask, grad[0], dim, &at_zero));
  LK_TRY(LK_APPLY(where, &at_zero, LK_TENSOR(is_first_zero), LK_TENSOR(at_zero), LK_INTEGER(0)));

  LK_TRY(later_terms(x, grad[0], dim, &into[0]));
  LK_TRY(LK_APPLY(div, &into[0], LK_TENSOR(into[0]), LK_TENSOR(x)));
  LK_TRY(LK_APPLY(logical_not, &mask, LK_TENSOR(zeros)));
  return LK_APPLY(where, &into[0], LK_TENSOR(mask), LK_TENSOR(into[0]), LK_TENSOR(at_zero));
}

static lk_status cumprod_differentiable(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  LK_AUTO lk_tensor *x = NULL;
  LK_TRY(lk_node_input(node, 0, node->saved[0], &x));
  LK_TRY(lk_cast(x, lk_dtype_widened(x->dtype), &x));
  return lk_running_product_gradient(x, *(int *)node->state, grad[0], &into[0]);
}

lk_status lk_cumprod(lk_tensor *x, int64_t dim, lk_tensor **out) {
  static const lk_node_type type = {"cumprod", sizeof(int), .backward = cumprod_backward,
                                    .differentiable_backward = cumprod_differentiable};
  int along = 0;
  LK_AUTO lk_tensor *y = NULL;
  lk_node *node = NULL;
  LK_TRY(lk_shape_dim(&x->layout.shape, dim, &along));
  LK_TRY(scan(&cumprod_kernel, x, along, false, &y));
  if (lk_dtype_is_floating(x->dtype)) LK_TRY(lk_tensor_cast(&y, x->dtype));
  LK_TRY(lk_node_record(&type, &x, 1, y, &node));
  if (node) {
    *(int *)node->state = along;
    LK_TRY(lk_node_save(node, 0, x));
  }
  return lk_tensor_move(&y, out);
}

typedef lk_status scan_function(lk_tensor *x, int64_t dim, lk_tensor **out);

static lk_status call_scan(scan_function *function, bool in_place, const lk_value *in, lk_results *out) {
  lk_tensor *x = in[0].tensor;
  /* Backward may need the values that the result overwrites. */
  LK_TRY(in_place ? lk_clone(x, &out->tensor) : lk_tensor_share(x, &out->tensor));
  if (in[2].given) LK_TRY(lk_cast(out->tensor, in[2].dtype, &out->tensor));
  LK_TRY(function(out->tensor, in[1].index, &out->tensor));
  if (in[2].given) LK_TRY(lk_cast(out->tensor, in[2].dtype, &out->tensor));
  return in_place ? lk_write_back(x, out) : LK_OK;
}

#define SCANNING "tensor x, index dim, *, dtype? dtype -> tensor"
#define SCANNING_OP(name, help)                                                \
  LK_OP(name, SCANNING, help) { return call_scan(lk_##name, false, in, out); } \
  LK_OP(name##_, SCANNING, help) { return call_scan(lk_##name, true, in, out); }

SCANNING_OP(cumsum, "The running sums along dim.")
SCANNING_OP(cumprod, "The running products along dim.")
