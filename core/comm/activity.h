/* What a rank says about itself, for reports. Each rank writes only its own, and it is plain data, so it can
 * be copied to other hosts. Whatever reads it must stay correct when a copy is late. */
#pragma once

#include "comm/fault.h"

#include <stdatomic.h>
#include <stdint.h>

/* Names a call in the same way on every rank. */
typedef struct lk_call_id {
  uint32_t group, epoch;
  int sender, receiver; /* -1 but for a send or recv */
  uint64_t sequence;
} lk_call_id;

typedef enum lk_cycle_stage { LK_NO_CYCLE, LK_CYCLE_SEEN, LK_CYCLE_CERTAIN } lk_cycle_stage;
typedef enum lk_telling { LK_UNTOLD, LK_TELLING, LK_TOLD } lk_telling;

typedef struct lk_wait {
  uint32_t number; /* counts this rank's waits from 1; 0 while it is not waiting */
  double since;    /* by its own host's clock; no other rank reads it */
  char call[320];
  bool awaited[LK_MAX_RANKS]; /* those who have not made the call, or every member if `all_arrived` */
  bool all_arrived;
  /* It ended so at `since`. The above stays a while, or a peer's report would blame this rank. */
  bool timed_out;
  lk_telling telling; /* of the report that it is slow */

  /* The wait cannot end until each of `needs` has started the call `needed`. */
  lk_call_id needed;
  bool needs[LK_MAX_RANKS];
  uint32_t holds_up[LK_MAX_RANKS]; /* by rank: the number of a wait that cannot end before this one, or 0 */
  lk_cycle_stage cycle;
} lk_wait;

enum { LK_RECENT_CALLS = 3 };

enum { LK_DOOR_TEXT = 64 };

typedef struct lk_shell_facts {
  bool held; /* for a prompt: no wait of any rank is slow or a deadlock, and no failure ends the job */
  bool wants_prompt; /* it has stopped by itself, and none has come */
  uint32_t stops;    /* how often that has become true */
  char local_door[LK_DOOR_TEXT], remote_door[LK_DOOR_TEXT];
} lk_shell_facts;

typedef struct lk_facts {
  lk_shell_facts shell;
  lk_wait wait;
  bool excused; /* something outside the job holds it up, so nobody's waiting counts toward a timeout */

  /* Whenever any rank's `questions` grows, every rank renews the rest and then its `answers`. */
  uint32_t questions, answers;
  char place[400];
  char recent[LK_RECENT_CALLS][256]; /* oldest first */
} lk_facts;

typedef struct lk_activity {
  _Atomic uint64_t version; /* odd while it is being written */
  _Atomic uint64_t facts[sizeof(lk_facts) / sizeof(uint64_t)];
} lk_activity;

/* This rank's facts, locked until they are published. Take no other lock in between. */
lk_facts *lk_activity_edit(void);
void lk_activity_publish(void);
/* For the one writer of a copy. */
void lk_activity_write(lk_activity *activity, const lk_facts *facts);
/* Copies the facts if they are newer than `version`, and whole. Any bytes are safe to read this way. */
void lk_activity_read(const lk_activity *activity, uint64_t *version, lk_facts *facts);

/* Says that an error which this rank is about to raise only follows from that rank's. Its own rank means an
 * error that several ranks raise together. The blame counts only if this rank dies of that very error. */
void lk_job_blame(int rank);
