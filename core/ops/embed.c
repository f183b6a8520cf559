/* These ops put a tensor into a part of a larger one, and list the positions of a triangle. They are made of
 * views and assignment. */
#include "ops/compose.h"
#include "ops/copy.h"
#include "ops/create.h"
#include "ops/mask.h"
#include "ops/nonzero.h"
#include "ops/slice.h"
#include "ops/strided.h"
#include "ops/view.h"
#include "tensor/layout.h"

static lk_status diag_embed(lk_tensor *x, int64_t offset, int64_t first, int64_t second, lk_tensor **out) {
  int last = lk_tensor_ndim(x) - 1, rows = 0, columns = 0;
  LK_REQUIRE(last >= 0, "expected a vector or a batch of them, got a scalar");
  LK_REQUIRE(offset >= -INT32_MAX && offset <= INT32_MAX, "diagonal %lld is too far from the main one",
             (long long)offset);
  lk_shape shape = x->layout.shape;
  LK_TRY(lk_shape_insert(&shape, last, 1));
  LK_TRY(lk_shape_dim(&shape, first, &rows));
  LK_TRY(lk_shape_dim(&shape, second, &columns));
  LK_REQUIRE(rows != columns, "dimension %d is named twice", rows + 1);
  int64_t size = lk_tensor_size(x, last) + LK_MAX(offset, -offset);
  for (int dim = 0, batch = 0; dim < shape.ndim; dim++)
    shape.size[dim] = dim == rows || dim == columns ? size : lk_tensor_size(x, batch++);
  LK_AUTO lk_tensor *y = NULL;
  LK_AUTO lk_tensor *line = NULL;
  LK_TRY(lk_full(&shape, lk_scalar_integer(0), x->dtype, x->storage->device, &y));
  LK_TRY(lk_diagonal(y, offset, rows, columns, &line));
  LK_TRY(lk_assign(line, LK_TENSOR(x)));
  return lk_tensor_move(&y, out);
}

LK_OP(diag_embed, "tensor x, integer offset = 0, index dim1 = -2, index dim2 = -1 -> tensor",
      "A matrix for each vector along the last dimension, with that vector on a diagonal.") {
  return diag_embed(in[0].tensor, in[1].integer, in[2].index, in[3].index, &out->tensor);
}

LK_OP(diagflat, "tensor x, integer offset = 0 -> tensor",
      "A matrix with all the elements of x on a diagonal.") {
  LK_AUTO lk_tensor *flat = NULL;
  LK_TRY(lk_flatten(in[0].tensor, 0, -1, &flat));
  return diag_embed(flat, in[1].integer, 0, 1, &out->tensor);
}

static lk_status overwrite(lk_tensor *part, lk_tensor *source) {
  LK_TRY(lk_tensor_check_same_device(part, source));
  LK_REQUIRE(lk_shape_equal(&part->layout.shape, &source->layout.shape),
             "src has shape %s, but its place has shape %s", LK_SHAPE_TEXT(&source->layout.shape),
             LK_SHAPE_TEXT(&part->layout.shape));
  return lk_assign(part, LK_TENSOR(source));
}

LK_OP(select_scatter, "tensor x, tensor src, index dim, index index -> tensor",
      "x, with src in the place that select gives.") {
  LK_AUTO lk_tensor *part = NULL;
  LK_TRY(lk_clone(in[0].tensor, &out->tensor));
  LK_TRY(lk_select(out->tensor, in[2].index, in[3].index, &part));
  return overwrite(part, in[1].tensor);
}

LK_OP(diagonal_scatter, "tensor x, tensor src, integer offset = 0, index dim1 = 1, index dim2 = 2 -> tensor",
      "x, with src in the place that diagonal gives.") {
  LK_AUTO lk_tensor *part = NULL;
  LK_TRY(lk_clone(in[0].tensor, &out->tensor));
  LK_TRY(lk_diagonal(out->tensor, in[2].integer, in[3].index, in[4].index, &part));
  return overwrite(part, in[1].tensor);
}

static lk_status triangle_indices(lk_triangle which, const lk_value *in, lk_tensor **out) {
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_full(&(lk_shape){2, {in[0].integer, in[1].integer}}, lk_scalar_bool(true), LK_BOOL,
                 lk_device_cpu(), &y));
  LK_TRY(lk_keep_triangle(which, y, in[2].integer, &y));
  LK_TRY(lk_nonzero(y, &y));
  LK_TRY(lk_transpose(y, 0, 1, &y));
  LK_TRY(lk_contiguous(y, &y));
  return lk_to(y, in[3].given ? in[3].dtype : LK_INT64, in[4].given ? in[4].device : lk_device_cpu(), out);
}

#define TRIANGLE "integer row, integer col, integer offset = 0, *, dtype? dtype, device? device -> tensor"

LK_OP(tril_indices, TRIANGLE, "Two rows: the row and the column, from 0, of each element that tril keeps.") {
  return triangle_indices(LK_LOWER, in, &out->tensor);
}

LK_OP(triu_indices, TRIANGLE, "Two rows: the row and the column, from 0, of each element that triu keeps.") {
  return triangle_indices(LK_UPPER, in, &out->tensor);
}
