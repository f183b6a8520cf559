/* What a rank says about itself, for reports. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

typedef struct lk_diagnosis_settings {
  int64_t check_replicas; /* steps between comparisons of the ranks' parameters, or 0 */
} lk_diagnosis_settings;

/* Plain data that only its rank writes, so that it can be copied to other hosts. */
typedef struct lk_activity {
  _Atomic uint64_t version; /* odd while it is being written */
} lk_activity;

/* Says that an error which this rank is about to raise only follows from that rank's. */
void lk_job_blame(int rank);
