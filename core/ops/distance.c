/* cdist gives the distance of each row of one matrix from each row of another. */
#include "ops/compose.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "ops/reduce.h"
#include "ops/statistics.h"
#include "ops/view.h"
#include "tensor/layout.h"

#include <string.h>

enum { MOST_DIRECT_ROWS = 25 }; /* PyTorch's threshold */

static const lk_dims last_dim = {1, {-1}};

static int64_t size_from_end(const lk_tensor *x, int back) {
  return lk_tensor_size(x, lk_tensor_ndim(x) - back);
}

static lk_status by_differences(lk_tensor *a, lk_tensor *b, double p, lk_tensor **out) {
  LK_AUTO lk_tensor *rows = NULL;
  LK_AUTO lk_tensor *differences = NULL;
  LK_TRY(lk_unsqueeze(a, -2, &rows));
  LK_TRY(lk_unsqueeze(b, -3, &differences));
  LK_TRY(LK_APPLY(sub, &differences, LK_TENSOR(rows), LK_TENSOR(differences)));
  return lk_norm(differences, size_from_end(a, 1) > 0 ? p : 1, &last_dim, false, out);
}

/* Adds the squared length of each vector that x has along `dim`. */
static lk_status add_squares(lk_tensor *x, int dim, double scale, lk_tensor **sums) {
  LK_AUTO lk_tensor *squares = NULL;
  LK_TRY(LK_APPLY(square, &squares, LK_TENSOR(x)));
  LK_TRY(lk_sum(squares, &(lk_dims){1, {dim}}, true, &squares));
  return LK_APPLY(add_scaled, sums, LK_TENSOR(squares), LK_TENSOR(*sums), LK_REAL(scale));
}

/* Uses |a - b|^2 = |a|^2 - 2 a.b + |b|^2, which needs no memory for the differences. Rounding can take that
 * below 0. The mask also makes the gradient 0 where the root's would be infinite. */
static lk_status by_products(lk_tensor *a, lk_tensor *b, lk_tensor **out) {
  LK_AUTO lk_tensor *columns = NULL;
  LK_AUTO lk_tensor *squares = NULL;
  LK_AUTO lk_tensor *coincide = NULL;
  LK_TRY(lk_transpose(b, -1, -2, &columns));
  LK_TRY(lk_matmul(a, columns, &squares));
  LK_TRY(add_squares(a, -1, -2, &squares));
  LK_TRY(add_squares(columns, -2, 1, &squares));
  LK_TRY(LK_APPLY(le, &coincide, LK_TENSOR(squares), LK_INTEGER(0)));
  LK_TRY(LK_APPLY(where, &squares, LK_TENSOR(coincide), LK_INTEGER(0), LK_TENSOR(squares)));
  return LK_APPLY(sqrt, out, LK_TENSOR(squares));
}

static lk_status read_mode(const lk_value *mode, bool is_large, bool *uses_products) {
  *uses_products = is_large;
  if (!mode->given || strcmp(mode->string, "use_mm_for_euclid_dist_if_necessary") == 0) return LK_OK;
  *uses_products = strcmp(mode->string, "use_mm_for_euclid_dist") == 0;
  LK_REQUIRE(*uses_products || strcmp(mode->string, "donot_use_mm_for_euclid_dist") == 0,
             "compute_mode must be \"use_mm_for_euclid_dist\", that with \"_if_necessary\" after it, or that "
             "with \"donot_\" before it; got \"%s\"",
             mode->string);
  return LK_OK;
}

LK_OP(cdist, "tensor x1, tensor x2, number p = 2, string? compute_mode -> tensor",
      "The p-norm of the difference between each row of x1 and each row of x2. Batches broadcast.") {
  lk_tensor *x1 = in[0].tensor, *x2 = in[1].tensor;
  LK_REQUIRE(lk_tensor_ndim(x1) >= 2 && lk_tensor_ndim(x2) >= 2 &&
                 size_from_end(x1, 1) == size_from_end(x2, 1),
             "expected matrices with equally many columns, or batches of them, got shapes %s and %s",
             LK_SHAPE_TEXT(&x1->layout.shape), LK_SHAPE_TEXT(&x2->layout.shape));
  LK_REQUIRE(in[2].number >= 0, "p must be at least 0, got %g", in[2].number);
  LK_TRY(lk_tensor_check_floating(x1));
  LK_REQUIRE(x1->dtype == x2->dtype, "the tensors have different dtypes, %s and %s; convert one with :to",
             lk_dtype_name(x1->dtype), lk_dtype_name(x2->dtype));
  bool uses_products = false;
  LK_TRY(read_mode(&in[3], LK_MAX(size_from_end(x1, 2), size_from_end(x2, 2)) > MOST_DIRECT_ROWS,
                   &uses_products));
  LK_AUTO lk_tensor *a = NULL;
  LK_AUTO lk_tensor *b = NULL;
  LK_TRY(lk_cast(x1, lk_dtype_widened(x1->dtype), &a));
  LK_TRY(lk_cast(x2, a->dtype, &b));
  LK_TRY(uses_products && in[2].number == 2 ? by_products(a, b, &out->tensor)
                                            : by_differences(a, b, in[2].number, &out->tensor));
  return lk_cast(out->tensor, x1->dtype, &out->tensor);
}
