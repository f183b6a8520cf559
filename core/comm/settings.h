/* What a launcher is told about a job, and passes on to its ranks. */
#pragma once

#include "comm/fault.h"

/* All zero when one launcher starts every rank. */
typedef struct lk_host_settings {
  int first_rank, local_size; /* those that this host's launcher starts */
  int master_port;
  char master_address[256];
} lk_host_settings;

typedef struct lk_diagnosis_settings {
  int64_t check_replicas; /* steps between comparisons of the ranks' parameters, or 0 */
  double slow_after;      /* seconds of waiting that earn a report, or 0 for the default */
  bool traces;
  int fault_count;
  lk_fault faults[LK_MAX_FAULTS];
} lk_diagnosis_settings;
