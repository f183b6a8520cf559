/* These ops choose elements by their rank. They are made of sort. */
#include "ops/create.h"
#include "ops/index.h"
#include "ops/reduce.h"
#include "ops/running.h"
#include "ops/slice.h"
#include "ops/sort.h"
#include "ops/view.h"
#include "tensor/layout.h"

/* Gives the elements at the positions in out->second, which has size 1 along `dim`. */
static lk_status finish(lk_tensor *x, int64_t dim, bool keepdim, lk_results *out) {
  LK_TRY(lk_gather(x, dim, out->second, &out->tensor));
  if (keepdim) return LK_OK;
  LK_TRY(lk_squeeze(out->tensor, &(lk_dims){1, {dim}}, &out->tensor));
  return lk_squeeze(out->second, &(lk_dims){1, {dim}}, &out->second);
}

LK_OP(kthvalue, "tensor x, integer k, index dim = -1, bool keepdim = false -> tensor, tensor",
      "The kth least value along dim, and its index. As in PyTorch, k counts from 1.") {
  lk_tensor *x = in[0].tensor;
  LK_REQUIRE(in[1].integer >= 1, "k counts from 1, got %lld", (long long)in[1].integer);
  LK_TRY(lk_argsort(x, in[2].index, false, &in[1].integer, &out->second));
  if (lk_tensor_ndim(x) > 0) LK_TRY(lk_slice(out->second, in[2].index, -1, 1, 1, &out->second));
  return finish(x, in[2].index, in[3].flag, out);
}

LK_OP(mode, "tensor x, index dim = -1, bool keepdim = false -> tensor, tensor",
      "The least of the most frequent values along dim, and the last index that holds it.") {
  lk_tensor *x = in[0].tensor;
  int dim = 0;
  LK_AUTO lk_tensor *sorted = NULL;
  LK_AUTO lk_tensor *order = NULL;
  LK_AUTO lk_tensor *counts = NULL;
  LK_AUTO lk_tensor *longest = NULL;
  LK_TRY(lk_shape_dim(&x->layout.shape, in[1].index, &dim));
  LK_TRY(lk_sort(x, dim, false, NULL, &sorted, &order));
  LK_TRY(lk_full(&x->layout.shape, lk_scalar_integer(1), LK_INT64, x->storage->device, &counts));
  LK_TRY(lk_running(lk_formula_add, counts, dim, sorted, &counts));
  LK_TRY(lk_extreme_position(LK_MAXIMUM, counts, &in[1].index, true, NULL, &longest));
  LK_TRY(lk_gather(order, dim, longest, &out->second));
  return finish(x, dim, in[2].flag, out);
}

LK_OP(msort, "tensor x -> tensor", "The values in order along dimension 1.") {
  LK_AUTO lk_tensor *order = NULL;
  return lk_sort(in[0].tensor, 0, false, NULL, &out->tensor, &order);
}
