/* These ops set a tensor against itself, shifted along a dimension. */
#include "ops/compose.h"
#include "ops/copy.h"
#include "ops/elementwise.h"
#include "ops/join.h"
#include "ops/view.h"
#include "tensor/layout.h"

static lk_status rotate(lk_tensor **x, int64_t dim, int64_t shift) {
  int along = 0;
  LK_TRY(lk_shape_real_dim(&(*x)->layout.shape, dim, &along));
  int64_t size = lk_tensor_size(*x, along), wrapped = size > 0 ? (shift % size + size) % size : 0;
  LK_AUTO lk_tensor *head = NULL;
  LK_AUTO lk_tensor *tail = NULL;
  LK_TRY(lk_narrow(*x, along, 0, size - wrapped, &head));
  LK_TRY(lk_narrow(*x, along, size - wrapped, wrapped, &tail));
  return lk_cat(&(lk_tensor_list){(lk_tensor *[]){tail, head}, 2}, along, x);
}

LK_OP(roll, "tensor x, sizes shifts, dims? dims -> tensor",
      "A copy that is shifted along each of dims, or else as a vector. What leaves one end enters at the "
      "other.") {
  lk_tensor *x = in[0].tensor;
  lk_sizes shifts = in[1].sizes;
  int count = in[2].given ? in[2].dims.count : 0;
  LK_REQUIRE(shifts.count == LK_MAX(count, 1), "there are %lld shifts for %d dimensions",
             (long long)shifts.count, count);
  lk_tensor_share(x, &out->tensor);
  for (int i = 0; i < count; i++) LK_TRY(rotate(&out->tensor, in[2].dims.dim[i], shifts.size[i]));
  if (count > 0) return LK_OK;
  LK_TRY(lk_flatten(x, 0, -1, &out->tensor));
  LK_TRY(rotate(&out->tensor, 0, shifts.size[0]));
  return lk_reshape(out->tensor, &x->layout.shape, &out->tensor);
}

LK_OP(diff, "tensor x, integer n = 1, index dim = -1, tensor? prepend, tensor? append -> tensor",
      "Each element less the one before it along dim, taken n times.") {
  lk_tensor **y = &out->tensor, *parts[3] = {0};
  int dim = 0, count = 0;
  LK_TRY(lk_shape_real_dim(&in[0].tensor->layout.shape, in[2].index, &dim));
  LK_REQUIRE(in[1].integer >= 0, "n cannot be negative, got %lld", (long long)in[1].integer);
  if (in[1].integer == 0) return lk_clone(in[0].tensor, y);
  if (in[3].given) parts[count++] = in[3].tensor;
  parts[count++] = in[0].tensor;
  if (in[4].given) parts[count++] = in[4].tensor;
  LK_TRY(count > 1 ? lk_cat(&(lk_tensor_list){parts, count}, dim, y) : lk_tensor_share(in[0].tensor, y));
  int64_t size = lk_tensor_size(*y, dim);
  if (in[1].integer >= size || (*y)->numel == 0) {
    LK_TRY(lk_narrow(*y, dim, 0, LK_MAX(size - in[1].integer, 0), y));
    return lk_clone(*y, y);
  }
  for (int64_t length = size - 1; length >= size - in[1].integer; length--) {
    LK_AUTO lk_tensor *later = NULL;
    LK_TRY(lk_narrow(*y, dim, 1, length, &later));
    LK_TRY(lk_narrow(*y, dim, 0, length, y));
    LK_TRY(lk_elementwise(later->dtype == LK_BOOL ? lk_formula_ne : lk_formula_sub,
                          (lk_operand[]){LK_TENSOR(later), LK_TENSOR(*y)}, y));
  }
  return LK_OK;
}
