#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

typedef enum lk_loss_reduction { LK_LOSS_MEAN, LK_LOSS_SUM, LK_LOSS_NONE } lk_loss_reduction;

/* Logits are [classes], [batch, classes] or [batch, classes, ...]. The target holds a class, counted from 0,
 * for each of their rows, or probabilities in their shape. `weight` is NULL or has an entry for
 * each class. */
lk_status lk_cross_entropy(lk_tensor *logits, lk_tensor *target, lk_tensor *weight, int64_t ignore_index,
                           lk_loss_reduction reduction, lk_tensor **out);
/* Does the same, with a share of each target, from 0 to 1, spread evenly over the classes. */
lk_status lk_smoothed_cross_entropy(lk_tensor *logits, lk_tensor *target, lk_tensor *weight,
                                    int64_t ignore_index, double smoothing, lk_loss_reduction reduction,
                                    lk_tensor **out);

/* Divides a sum by the total weight of its items, which is a floating-point scalar. The node, which is
 * called `name`, says that the result is a mean, so DDP can weigh it. */
lk_status lk_weighted_mean(const char *name, lk_tensor *sum, lk_tensor *total_weight, lk_tensor **out);

/* Computes cross-entropy from log-probabilities and labels. */
lk_status lk_nll_loss(lk_tensor *input, lk_tensor *target, lk_tensor *weight, int64_t ignore_index,
                      lk_loss_reduction reduction, lk_tensor **out);
/* Adds a last dimension. With -1 for `classes` it waits for the device, to find the greatest label. */
lk_status lk_one_hot(lk_tensor *labels, int64_t classes, lk_tensor **out);

/* The weights are NULL or expand to the shape of the input, which is the target's too. The first of these
 * waits for the device, to check that it has been given probabilities. */
lk_status lk_binary_cross_entropy(lk_tensor *input, lk_tensor *target, lk_tensor *weight,
                                  lk_loss_reduction reduction, lk_tensor **out);
lk_status lk_binary_cross_entropy_with_logits(lk_tensor *input, lk_tensor *target, lk_tensor *weight,
                                              lk_tensor *positive_weight, lk_loss_reduction reduction,
                                              lk_tensor **out);

lk_status lk_mse_loss(lk_tensor *input, lk_tensor *target, lk_loss_reduction reduction, lk_tensor **out);
/* A `beta` of 0 gives the plain absolute error. */
lk_status lk_smooth_l1_loss(lk_tensor *input, lk_tensor *target, double beta, lk_loss_reduction reduction,
                            lk_tensor **out);

LK_END_C
