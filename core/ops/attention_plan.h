/* The attention ops share these functions, which check a call and pass it to the fused kernels. */
#pragma once

#include "base/random.h"
#include "ops/attention.h"

LK_BEGIN_C

enum { LK_QUERY, LK_KEY, LK_VALUE, LK_MASK, LK_ATTENTION_INPUTS }; /* the mask may be NULL */

/* Backward computes the weights again, so a node keeps this and nothing of their size. */
typedef struct lk_attention_plan {
  lk_shape batch;
  lk_attention_options options;
  lk_random stream;
} lk_attention_plan;

/* Returns the scale that an op uses when none is given. */
double lk_attention_usual_scale(int64_t width);
/* Returns the dtype in which the fused kernels would compute. */
lk_dtype lk_attention_kernel_dtype(const lk_tensor *query);
/* Checks the inputs. If a fused kernel takes them, the plan has drawn its dropout and must be run. */
lk_status lk_attention_make_plan(lk_tensor *const *inputs, const lk_attention_options *options,
                                 lk_attention_plan *out, bool *fuses);

/* The output and the gradients have the kernel's dtype and the plan's batch. They are dense or, in bfloat16,
 * at least their rows are. Only bfloat16 leaves statistics, and needs them and the output again in backward.
 */
lk_status lk_attention_run(const lk_attention_plan *plan, lk_tensor *const *inputs, lk_tensor *output,
                           lk_tensor **statistics);
lk_status lk_attention_run_backward(const lk_attention_plan *plan, lk_tensor *const *inputs,
                                    lk_tensor *statistics, lk_tensor *output, lk_tensor *grad,
                                    lk_tensor *const *gradients);

/* Gives the three gradients of a fused call from recorded ops, for a backward with create_graph. The inputs
 * have their history. The gradients are widened, and have the plan's batch. */
lk_status lk_attention_composed_backward(const lk_attention_plan *plan, lk_tensor *const *inputs,
                                         lk_tensor *grad, lk_tensor **gradients);

/* Returns the shape [batch..., rows, columns]. */
lk_shape lk_attention_matrices(lk_shape batch, int64_t rows, int64_t columns);

LK_END_C
