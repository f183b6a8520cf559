/* The settings that a launcher is given for a job, and passes on to its ranks. */
#pragma once

#include "job/call.h"

/* Every field is zero when one launcher starts all the ranks. */
typedef struct lk_host_settings {
  int first_rank, local_size; /* This host's launcher starts these ranks. */
  int master_port;
  char master_address[256];
} lk_host_settings;

enum { LK_MAX_FAULTS = 16, LK_ANY_COLLECTIVE = -1 };

#define LK_FAULT_ACTIONS(X) X(LK_FAULT_KILL, "kill") X(LK_FAULT_STALL, "stall") X(LK_FAULT_DELAY, "delay")
typedef enum lk_fault_action { LK_FAULT_ACTIONS(LK_COMM_ENUMERATOR) } lk_fault_action;

/* watchdog/fault.h injects these. */
typedef struct lk_fault {
  lk_fault_action action;
  int rank;
  int kind;       /* Only calls of this lk_collective_kind count, unless it is LK_ANY_COLLECTIVE. */
  int64_t at;     /* The fault happens before this call of that rank, counted from 1 and from now. */
  double seconds; /* A delay lasts this long. */
} lk_fault;

typedef struct lk_diagnosis_settings {
  int64_t check_replicas; /* The ranks compare their parameters once in this many steps, unless it is 0. */
  double slow_after;      /* A wait is reported after this many seconds. 0 means the default. */
  bool traces;
  int fault_count;
  lk_fault faults[LK_MAX_FAULTS];
} lk_diagnosis_settings;
