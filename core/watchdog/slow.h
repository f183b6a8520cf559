/* Decides from a status snapshot when a wait counts as slow, and who reports it. Both functions are pure.
 *
 * One report covers every rank, so each host prints only one. A rank whose wait is slow becomes
 * LK_SLOW_REPORTING and asks the ranks where they are. If several do that at once, the lowest goes on. It
 * prints once the answers are in, and then every waiting rank of its host becomes LK_SLOW_REPORTED. */
#pragma once

#include "job/snapshot.h"

typedef enum lk_slow_action {
  LK_SLOW_NOTHING,
  LK_SLOW_ASK,           /* Become LK_SLOW_REPORTING, and ask the ranks where they are. */
  LK_SLOW_PRINT,         /* Become LK_SLOW_REPORTED, and print the report. */
  LK_SLOW_MARK_REPORTED, /* Become LK_SLOW_REPORTED, because another rank has printed it. */
} lk_slow_action;

lk_slow_action lk_slow_decide(const lk_snapshot *snapshot, int rank, double slow_after);
/* Returns the time before which no waiting counts toward a timeout. That is the snapshot's own time while a
 * rank is held for a prompt or blocked by its output, and otherwise the end of the last Ctrl-Z. */
double lk_slow_paused_until(const lk_snapshot *snapshot);
