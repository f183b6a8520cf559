#include "ops/nonzero.h"

#include "ops/copy.h"
#include "ops/elementwise.h"
#include "ops/reduce.h"
#include "ops/slice.h"
#include "ops/view.h"
#include "tensor/copy.h"

#include <string.h>

static void list_positions(const lk_tensor *mask, int64_t *rows) {
  const uint8_t *flags = lk_tensor_data(mask);
  int ndim = lk_tensor_ndim(mask);
  int64_t position[LK_MAX_DIMS] = {0};
  for (int64_t i = 0; i < mask->numel && ndim > 0; i++) {
    if (flags[i]) {
      memcpy(rows, position, (size_t)ndim * sizeof *rows);
      rows += ndim;
    }
    for (int dim = ndim - 1; dim >= 0 && ++position[dim] == lk_tensor_size(mask, dim); dim--)
      position[dim] = 0;
  }
}

static lk_status mask_of(lk_tensor *x, lk_tensor **out) {
  return x->dtype == LK_BOOL ? lk_tensor_share(x, out) : LK_APPLY(ne, out, LK_TENSOR(x), LK_INTEGER(0));
}

lk_status lk_nonzero(lk_tensor *x, lk_tensor **out) {
  LK_AUTO lk_tensor *mask = NULL;
  LK_AUTO lk_tensor *host = NULL;
  LK_AUTO lk_tensor *rows = NULL;
  LK_TRY(mask_of(x, &mask));
  LK_TRY(lk_tensor_duplicate(mask, LK_BOOL, lk_device_cpu(), &host));
  const uint8_t *flags = lk_tensor_data(host);
  int64_t count = 0;
  for (int64_t i = 0; i < host->numel; i++) count += flags[i] != 0;
  LK_TRY(lk_tensor_new(&(lk_shape){2, {count, lk_tensor_ndim(x)}}, LK_INT64, lk_device_cpu(), &rows));
  list_positions(host, lk_tensor_data(rows));
  return lk_to(rows, LK_INT64, x->storage->device, out);
}

lk_status lk_nonzero_by_dimension(lk_tensor *x, lk_tensor_list *out) {
  LK_AUTO lk_tensor *rows = lk_tensor_retain(x);
  if (lk_tensor_ndim(x) == 0) LK_TRY(lk_unsqueeze(x, 0, &rows));
  LK_TRY(lk_nonzero(rows, &rows));
  LK_TRY(lk_tensor_list_new(lk_tensor_size(rows, 1), out));
  for (int64_t dim = 0; dim < out->count; dim++) LK_TRY(lk_select(rows, 1, dim, &out->items[dim]));
  return LK_OK;
}

LK_OP(nonzero, "tensor x, *, bool as_tuple = false -> tensor|tensors",
      "The indices, from 0, of the elements that are not zero: a row for each element, or a vector for each "
      "dimension.") {
  return in[1].flag ? lk_nonzero_by_dimension(in[0].tensor, &out->list)
                    : lk_nonzero(in[0].tensor, &out->tensor);
}

LK_OP(count_nonzero, "tensor x, dims? dim -> tensor",
      "The number of elements that are not zero, over some dimensions or all.") {
  LK_TRY(mask_of(in[0].tensor, &out->tensor));
  return lk_sum(out->tensor, in[1].given && in[1].dims.count > 0 ? &in[1].dims : NULL, false, &out->tensor);
}
