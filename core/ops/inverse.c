/* The inverse comes from Gauss-Jordan elimination with partial pivoting. It is made of other ops, a dozen for
 * each row, so it suits the small matrices of geometry rather than large systems. */
#include "autograd/differentiable.h"
#include "ops/copy.h"
#include "ops/elementwise.h"
#include "ops/index.h"
#include "ops/join.h"
#include "ops/matmul.h"
#include "ops/reduce.h"
#include "ops/slice.h"
#include "ops/view.h"
#include "ops/widen.h"
#include "tensor/copy.h"

/* Gives each matrix with the identity to its right. */
static lk_status augment(lk_tensor *x, int64_t size, lk_tensor **out) {
  LK_AUTO lk_tensor *rows = NULL;
  LK_AUTO lk_tensor *identity = NULL;
  LK_TRY(lk_count_up(size, x, &identity));
  LK_TRY(lk_unsqueeze(identity, 1, &rows));
  LK_TRY(LK_APPLY(eq, &identity, LK_TENSOR(rows), LK_TENSOR(identity)));
  LK_TRY(lk_expand(identity, &x->layout.shape, &identity));
  LK_TRY(lk_cat(&(lk_tensor_list){(lk_tensor *[]){x, identity}, 2}, -1, out));
  return lk_widen(*out, out);
}

/* Takes out the row, from `step` on, that is largest in that column. Row `step` moves to its place. */
static lk_status take_pivot_row(lk_tensor **work, int64_t step, int64_t size, lk_tensor **out) {
  LK_AUTO lk_tensor *best = NULL;
  LK_AUTO lk_tensor *part = NULL;
  LK_TRY(lk_narrow(*work, -2, step, size - step, &part));
  LK_TRY(lk_narrow(part, -1, step, 1, &part));
  LK_TRY(LK_APPLY(abs, &part, LK_TENSOR(part)));
  LK_TRY(lk_extreme_position(LK_MAXIMUM, part, &(int64_t){-2}, true, NULL, &best));
  LK_TRY(LK_APPLY(add, &best, LK_TENSOR(best), LK_INTEGER(step)));
  LK_TRY(lk_narrow(*work, -2, step, 1, &part));
  LK_TRY(lk_expand(best, &part->layout.shape, &best));
  LK_TRY(lk_gather(*work, -2, best, out));
  return lk_scatter(*work, -2, best, LK_TENSOR(part), work);
}

/* Turns a column into that of the identity. `regular` stays true for each matrix whose pivot is not 0. */
static lk_status eliminate(lk_tensor **work, int64_t step, int64_t size, lk_tensor **regular) {
  LK_AUTO lk_tensor *row = NULL;
  LK_AUTO lk_tensor *part = NULL;
  LK_TRY(take_pivot_row(work, step, size, &row));
  LK_TRY(lk_narrow(row, -1, step, 1, &part));
  LK_TRY(LK_APPLY(logical_and, regular, LK_TENSOR(*regular ? *regular : part), LK_TENSOR(part)));
  LK_TRY(LK_APPLY(div, &row, LK_TENSOR(row), LK_TENSOR(part)));
  LK_TRY(lk_narrow(*work, -1, step, 1, &part));
  LK_TRY(LK_APPLY(neg, &part, LK_TENSOR(part)));
  LK_TRY(LK_APPLY(add_scaled, work, LK_TENSOR(*work), LK_TENSOR(part), LK_TENSOR(row)));
  LK_TRY(lk_narrow(*work, -2, step, 1, &part));
  return lk_assign(part, LK_TENSOR(row));
}

static lk_status invert(lk_tensor *x, int64_t size, lk_tensor **out) {
  LK_NO_GRAD();
  if (x->numel == 0) return lk_tensor_new_like(x, out);
  LK_AUTO lk_tensor *work = NULL;
  LK_AUTO lk_tensor *regular = NULL;
  bool all_regular = false;
  LK_TRY(augment(x, size, &work));
  for (int64_t step = 0; step < size; step++) LK_TRY(eliminate(&work, step, size, &regular));
  LK_TRY(lk_all_true(regular, &all_regular));
  LK_REQUIRE(all_regular, "a matrix is singular, so it has no inverse");
  LK_TRY(lk_narrow(work, -1, size, size, &work));
  return lk_tensor_duplicate(work, x->dtype, x->storage->device, out);
}

/* The gradient is -y' g y', where y' is the inverse's transpose. */
static lk_status gradient_from(lk_tensor *inverse, lk_tensor *grad, lk_tensor **out) {
  LK_AUTO lk_tensor *transposed = NULL;
  LK_TRY(lk_transpose(inverse, -2, -1, &transposed));
  LK_TRY(lk_matmul(transposed, grad, out));
  LK_TRY(lk_matmul(*out, transposed, out));
  return LK_APPLY(neg, out, LK_TENSOR(*out));
}

static lk_status inverse_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  return gradient_from(node->saved[0], grad[0], &into[0]);
}

static lk_status inverse_differentiable_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  LK_AUTO lk_tensor *inverse = NULL;
  LK_TRY(lk_node_output(node, 0, node->saved[0], &inverse));
  return gradient_from(inverse, grad[0], &into[0]);
}

LK_OP(inverse, "tensor x -> tensor",
      "The inverse of each matrix. It is meant for small ones, and waits for the device.") {
  static const lk_node_type type = {"inverse", .backward = inverse_backward,
                                    .differentiable_backward = inverse_differentiable_backward};
  lk_tensor *x = in[0].tensor;
  int ndim = lk_tensor_ndim(x);
  LK_TRY(lk_tensor_check_floating(x));
  LK_REQUIRE(ndim >= 2 && lk_tensor_size(x, ndim - 2) == lk_tensor_size(x, ndim - 1),
             "expected a square matrix or a batch of them, got shape %s", LK_SHAPE_TEXT(&x->layout.shape));
  lk_node *node = NULL;
  LK_TRY(invert(x, lk_tensor_size(x, ndim - 1), &out->tensor));
  LK_TRY(lk_node_record(&type, &x, 1, out->tensor, &node));
  return node ? lk_node_save(node, 0, out->tensor) : LK_OK;
}
