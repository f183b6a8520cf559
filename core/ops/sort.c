#include "ops/sort.h"

#include "kernels/sort.h"
#include "ops/index.h"
#include "ops/op.h"
#include "tensor/copy.h"

static lk_kernel sort_kernel = {.name = "sort"};

/* Exchanges a dimension with the last, and makes the result dense. */
static lk_status swap_with_last(lk_tensor *x, int dim, lk_dtype dtype, lk_tensor **out) {
  int order[LK_MAX_DIMS], last = lk_tensor_ndim(x) - 1;
  for (int d = 0; d <= last; d++) order[d] = d == dim ? last : d == last ? dim : d;
  LK_AUTO lk_tensor *swapped = NULL;
  LK_TRY(lk_tensor_alias(x, lk_layout_permute(&x->layout, order), &swapped));
  return lk_tensor_dense(swapped, dtype, out);
}

static int64_t length_along(const lk_tensor *x, int dim) {
  return lk_tensor_ndim(x) > 0 ? lk_tensor_size(x, dim) : 1;
}

static lk_status find_order(lk_tensor *x, int64_t count, int dim, bool descending, lk_tensor **out) {
  lk_device *device = x->storage->device;
  LK_AUTO lk_tensor *rows = NULL;
  LK_AUTO lk_tensor *positions = NULL;
  LK_TRY(swap_with_last(x, dim, lk_dtype_widened(x->dtype), &rows));
  lk_shape shape = rows->layout.shape;
  if (shape.ndim > 0) shape.size[shape.ndim - 1] = count;
  LK_TRY(lk_tensor_new(&shape, LK_INT64, device, &positions));
  if (positions->numel > 0) {
    lk_sort_arguments arguments = {.rows = positions->numel / count,
                                   .columns = length_along(x, dim),
                                   .count = count,
                                   .descending = descending,
                                   .input = lk_tensor_data(rows),
                                   .positions = lk_tensor_data(positions)};
    LK_TRY(lk_kernel_run(&sort_kernel, device, rows->dtype, &arguments));
  }
  return swap_with_last(positions, dim, LK_INT64, out);
}

lk_status lk_argsort(lk_tensor *x, int64_t dim, bool descending, const int64_t *count, lk_tensor **out) {
  int along = 0;
  LK_TRY(lk_shape_dim(&x->layout.shape, dim, &along));
  int64_t length = length_along(x, along), wanted = count ? *count : length;
  LK_REQUIRE(wanted >= 0 && wanted <= length, "k is %lld, but dimension %d of shape %s has %lld elements",
             (long long)wanted, along + 1, LK_SHAPE_TEXT(&x->layout.shape), (long long)length);
  return find_order(x, lk_tensor_ndim(x) > 0 ? wanted : 1, along, descending, out);
}

lk_status lk_sort(lk_tensor *x, int64_t dim, bool descending, const int64_t *count, lk_tensor **values,
                  lk_tensor **positions) {
  LK_AUTO lk_tensor *order = NULL;
  LK_TRY(lk_argsort(x, dim, descending, count, &order));
  LK_TRY(lk_gather(x, dim, order, values));
  return lk_tensor_move(&order, positions);
}

/* `stable` and `sorted` only permit a weaker order, so they change nothing. */
#define SORTING "tensor x, index dim = -1, bool descending = false, *, bool stable = false"

LK_OP(sort, SORTING " -> tensor, tensor", "The values in stable order along dim, and their indices.") {
  return lk_sort(in[0].tensor, in[1].index, in[2].flag, NULL, &out->tensor, &out->second);
}

LK_OP(argsort, SORTING " -> tensor", "The indices, from 0, that put x in stable order along dim.") {
  return lk_argsort(in[0].tensor, in[1].index, in[2].flag, NULL, &out->tensor);
}

LK_OP(topk, "tensor x, integer k, index dim = -1, bool largest = true, bool sorted = true -> tensor, tensor",
      "The k greatest, or least, values along dim in order, and their indices.") {
  return lk_sort(in[0].tensor, in[2].index, in[3].flag, &in[1].integer, &out->tensor, &out->second);
}
