/* These reductions are made of others. A NULL `dims` means all dimensions. */
#pragma once

#include "ops/op.h"

LK_BEGIN_C

/* The squared deviations from the mean are divided by their number less `correction`. */
lk_status lk_var(lk_tensor *x, const lk_dims *dims, double correction, bool keepdim, lk_tensor **out);
lk_status lk_std(lk_tensor *x, const lk_dims *dims, double correction, bool keepdim, lk_tensor **out);
/* Computes the p-norm of the elements as one vector. `p` may be 0, negative or infinite. */
lk_status lk_norm(lk_tensor *x, double p, const lk_dims *dims, bool keepdim, lk_tensor **out);
/* Computes x / max(norm(x), eps). */
lk_status lk_normalize(lk_tensor *x, double p, const lk_dims *dims, double eps, lk_tensor **out);
/* The two broadcast, and each one's norm is taken to be at least `eps`. */
lk_status lk_cosine_similarity(lk_tensor *a, lk_tensor *b, int64_t dim, double eps, lk_tensor **out);
lk_status lk_logsumexp(lk_tensor *x, const lk_dims *dims, bool keepdim, lk_tensor **out);

LK_END_C
