#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Backward needs three numbers for each row: its maximum m, log(sum(exp(logit - m))), and its weighted
 * target's sum. */
enum { LK_ROW_MAXIMUM, LK_ROW_LOG_SUM, LK_ROW_MASS, LK_ROW_NORMS };

/* Everything is dense. The logits and their gradient have the kernel's dtype, and the other numbers have it
 * widened. There may be no rows. A row's weight is 0 if it is ignored, and otherwise its class's weight,
 * or 1. A target out of range counts as ignored, and is an error at once or, on a GPU, at the next wait. */
typedef struct lk_cross_entropy_arguments {
  int64_t rows, classes, ignore_index;
  const void *logits; /* [rows, classes] */
  const int64_t *target;
  const void *weight; /* [classes], or NULL */
  double smoothing;   /* the target is (1 - smoothing) * one_hot + smoothing / classes, times the weights */
  bool averages;

  /* "cross_entropy" writes these, and "cross_entropy_backward" reads the last two. */
  void *losses;  /* [rows], weighted */
  void *total;   /* their sum over the divisor */
  void *divisor; /* the sum of the rows' weights when averaging, and otherwise 1 */
  void *norms;   /* [rows, LK_ROW_NORMS] */

  /* "cross_entropy_backward": grad_logits = (softmax * mass - target) * grad[row * grad_stride] / divisor,
   * and exactly 0 in an ignored row. */
  const void *grad;
  int64_t grad_stride;
  void *grad_logits;
} lk_cross_entropy_arguments;

/* This format takes the target and the number of classes. */
#define LK_TARGET_FAULT "target %lld is out of range for %lld classes (labels count from 0)"
