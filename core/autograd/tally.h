/* A tally is what the node of a sum or a mean says about itself: how many items it covers, and which call in
 * the script made it. From the tallies a backward finds the terms of its loss (terms.h). */
#pragma once

#include "autograd/graph.h"
#include "base/embedder.h"

LK_BEGIN_C

void lk_call_site_locate(lk_call_site *site);

typedef enum lk_tally_kind {
  LK_TALLY_MEAN,    /* one number */
  LK_TALLY_SUM,     /* one number */
  LK_TALLY_COLUMNS, /* several means, each over the first dimension */
} lk_tally_kind;

struct lk_tally {
  lk_tally_kind kind;
  double count;
  lk_tensor
      *device_count; /* in place of `count`, where only the device knows it; freed like a saved tensor */
  lk_call_site site;
};

/* `tally` lies in the node's state. `device_count` is NULL, or a float32 or float64 scalar. */
void lk_node_set_tally(lk_node *node, lk_tally *tally, lk_tally_kind kind, double count,
                       lk_tensor *device_count);

/* During backward, this returns what a mean must divide its gradient by in place of its count, or NULL. The
 * divisor is a scalar on the mean's device, of the mean's dtype widened. */
lk_tensor *lk_node_divisor(const lk_node *node);
/* Returns whether the node's backward is running only to find the factors of terms. It must then make no
 * collective. */
bool lk_node_is_in_dry_run(const lk_node *node);

LK_END_C
