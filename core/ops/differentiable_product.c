/* The gradient of a product is the product of the other elements. It is found without dividing, so that every
 * derivative is right where elements are zero. */
#include "ops/differentiable.h"

#include "ops/create.h"
#include "ops/join.h"
#include "ops/reduce.h"
#include "ops/slice.h"

/* Moves the elements along `dim` by `distance`, which may be negative, and fills the gap with a number. */
static lk_status shift(lk_tensor *x, int dim, int64_t distance, int fill, lk_tensor **out) {
  lk_shape gap = x->layout.shape;
  gap.size[dim] = distance < 0 ? -distance : distance;
  LK_AUTO lk_tensor *filler = NULL;
  LK_AUTO lk_tensor *rest = NULL;
  LK_TRY(lk_full(&gap, lk_scalar_integer(fill), x->dtype, x->storage->device, &filler));
  LK_TRY(lk_slice(x, dim, LK_MAX(-distance, 0), lk_tensor_size(x, dim) - gap.size[dim], 1, &rest));
  lk_tensor *parts[] = {distance > 0 ? filler : rest, distance > 0 ? rest : filler};
  return lk_cat(&(lk_tensor_list){parts, 2}, dim, out);
}

/* Multiplies `product` by the elements before each one, or for a direction of -1 by those after it. Each pass
 * doubles the number that are covered. */
static lk_status include_side(lk_tensor *x, int dim, int direction, lk_tensor **product) {
  LK_AUTO lk_tensor *side = NULL;
  LK_AUTO lk_tensor *further = NULL;
  LK_TRY(shift(x, dim, direction, 1, &side));
  for (int64_t covered = 1; covered < lk_tensor_size(x, dim) - 1; covered *= 2) {
    LK_TRY(shift(side, dim, direction * covered, 1, &further));
    LK_TRY(LK_APPLY(mul, &side, LK_TENSOR(side), LK_TENSOR(further)));
  }
  return LK_APPLY(mul, product, LK_TENSOR(*product), LK_TENSOR(side));
}

lk_status lk_product_of_others(lk_tensor *x, unsigned dims, lk_tensor **out) {
  LK_AUTO lk_tensor *rest = lk_tensor_retain(x);
  LK_AUTO lk_tensor *product = NULL;
  LK_TRY(lk_full(&x->layout.shape, lk_scalar_integer(1), x->dtype, x->storage->device, &product));
  for (int dim = 0; dim < lk_tensor_ndim(x) && x->numel > 0; dim++) {
    if (!(dims >> dim & 1U)) continue;
    LK_TRY(include_side(rest, dim, 1, &product));
    LK_TRY(include_side(rest, dim, -1, &product));
    LK_TRY(lk_prod(rest, &(lk_dims){1, {dim}}, true, &rest));
  }
  return lk_tensor_move(&product, out);
}

/* The gradient of x[i] is the product before it times s[i], where s[i] = grad[i] + x[i + 1] * s[i + 1]. Each
 * pass doubles the number of terms in s. */
lk_status lk_running_product_gradient(lk_tensor *x, int dim, lk_tensor *grad, lk_tensor **out) {
  if (lk_tensor_ndim(x) == 0 || x->numel == 0) return lk_tensor_share(grad, out);
  LK_AUTO lk_tensor *sums = lk_tensor_retain(grad);
  LK_AUTO lk_tensor *factors = NULL;
  LK_AUTO lk_tensor *further = NULL;
  LK_TRY(shift(x, dim, -1, 0, &factors));
  for (int64_t covered = 1; covered < lk_tensor_size(x, dim); covered *= 2) {
    LK_TRY(shift(sums, dim, -covered, 0, &further));
    LK_TRY(LK_APPLY(mul, &further, LK_TENSOR(factors), LK_TENSOR(further)));
    LK_TRY(LK_APPLY(add, &sums, LK_TENSOR(sums), LK_TENSOR(further)));
    LK_TRY(shift(factors, dim, -covered, 0, &further));
    LK_TRY(LK_APPLY(mul, &factors, LK_TENSOR(factors), LK_TENSOR(further)));
  }
  LK_TRY(include_side(x, dim, 1, &sums));
  return lk_tensor_move(&sums, out);
}
