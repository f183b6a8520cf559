/* Faults on request, for tests and reproductions. */
#pragma once

#include "comm/collective.h"

enum { LK_MAX_FAULTS = 16, LK_ANY_COLLECTIVE = -1 };

#define LK_FAULT_ACTIONS(X) X(LK_FAULT_KILL, "kill") X(LK_FAULT_STALL, "stall") X(LK_FAULT_DELAY, "delay")
typedef enum lk_fault_action { LK_FAULT_ACTIONS(LK_COMM_ENUMERATOR) } lk_fault_action;

typedef struct lk_fault {
  lk_fault_action action;
  int rank;
  int kind;       /* the only lk_collective_kind that counts, or LK_ANY_COLLECTIVE */
  int64_t at;     /* it strikes before that rank's at'th call from now, counted from 1 */
  double seconds; /* of a delay */
} lk_fault;

/* Does nothing on the other ranks. */
lk_status lk_fault_arm(const lk_fault *fault);
/* Counts a call that is about to be posted, and strikes if its turn has come. */
void lk_faults_meet(lk_collective_kind kind, const lk_site *site);
/* Warns of those whose turn never came, since a test would pass without its fault. */
void lk_faults_finish(void);
