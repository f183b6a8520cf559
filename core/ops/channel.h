/* These are the two passes that batch normalisation makes over a tensor of shape [batch, channels, ...], in
 * either format. batch_norm.h joins them. */
#pragma once

#include "autograd/graph.h"
#include "kernels/channel.h"

LK_BEGIN_C

/* The result has shape [2, channels], and holds each channel's mean, then its biased variance. A channel with
 * no values has zeros. */
lk_status lk_channel_moments(lk_tensor *x, lk_dtype dtype, lk_tensor **out);
/* Computes (x - centre) * scale + shift, with the dtype of x. The three vectors have shape [channels];
 * `centre` and `shift` may be NULL. */
lk_status lk_channel_affine(lk_tensor *x, lk_tensor *centre, lk_tensor *scale, lk_tensor *shift,
                            lk_tensor **out);

/* The rest is for batch_norm.c. */

lk_status lk_channel_check_input(const lk_tensor *x);
/* Gives `x` as the kernels take it. */
lk_status lk_channel_prepare(lk_tensor *x, bool channels_last, lk_tensor **out);
/* These two fill in the sizes and the input, which is prepared. The second makes *out if that is NULL. */
lk_status lk_channel_run_sums(lk_tensor *x, bool channels_last, lk_channel_sums_arguments arguments);
lk_status lk_channel_run_affine(lk_tensor *x, bool channels_last, lk_channel_affine_arguments arguments,
                                lk_tensor **out);
/* Gives grad * scale, in the place of a node's gradient if it can. It takes `*prepared`, which is that
 * gradient. */
lk_status lk_channel_scale_gradient(const lk_node *node, lk_tensor **prepared, bool channels_last,
                                    const double *scale, lk_tensor **out);
/* Gives a row of a dense float64 matrix, with no history. */
lk_status lk_channel_row(const lk_tensor *matrix, int row, lk_tensor **out);

/* Gives a recorded summary of shape [1, LK_SUMMARY_ROWS, channels] (kernels/batch_norm.h). Unless `then` is
 * NULL, the same kernel writes its factors from that one summary. */
lk_status lk_channel_summary(lk_tensor *x, const lk_batch_norm_arguments *then, lk_tensor **out);

/* An op that normalises `x` gives it two gradients: grad * scale, and one through the summary. They nearly
 * cancel, so they must be added before they are rounded to 16 bits. The summary's node therefore offers to do
 * both in one kernel. It gets two more outputs, the carriers, to which the op sends `grad` and `scale` as
 * their gradients. Both stay NULL if `summary` is not a recorded summary of `x`, or already has carriers. */
lk_status lk_channel_take_carriers(const lk_tensor *summary, lk_tensor *x, lk_tensor **for_grad,
                                   lk_tensor **for_scale);

/* With recorded ops, this sums `grad`, and grad * (x - centre), over each channel. */
lk_status lk_channel_record_sums(lk_tensor *x, lk_tensor *centre, lk_tensor *grad, lk_tensor **sum,
                                 lk_tensor **product);

LK_END_C
