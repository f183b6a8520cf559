/* What means.c and means_report.c share. */
#pragma once

#include "autograd/tally.h"
#include "ddp/means.h"
#include "ddp/state.h"
#include "kernels/means.h"

typedef struct lk_known_term {
  uint32_t key;
  lk_call_site site;
} lk_known_term;

/* The tensors lie beside the ballot, and hold the structs of means_kernel.h as int64. */
struct lk_means {
  lk_tensor *table, *window, *spare_window, *result;
  /* A GPU's verdict is read steps later, so these outlive the graph. */
  lk_known_term *known;
  size_t known_count, known_capacity;
  lk_site loader; /* of the last uneven batch */
};

/* Keeps the place of a term, for a report. */
lk_status lk_means_remember(lk_means *means, uint32_t key, const lk_call_site *site);
