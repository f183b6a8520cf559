/* The inside of a reducer, and what the files of this folder do to it. */
#pragma once

#include "autograd/leaf.h"
#include "autograd/observer.h"
#include "ddp/buckets.h"
#include "ddp/monitor_state.h"
#include "ddp/reducer.h"

#include <sys/queue.h>

typedef enum lk_habit { LK_HABIT_UNKNOWN, LK_HABIT_USED, LK_HABIT_UNUSED } lk_habit;

typedef struct lk_member {
  lk_node *leaf;
  char *name;
  lk_habit habit; /* for static_graph: what the first backward that expected it did */
  bool expected;  /* in this round: it was trainable at the forward of a tag that was reached */
  bool reached;   /* in this round, or in the no_sync window before it */
  bool used;      /* in this round: this rank has a gradient of its own for it, if only a nil one */
} lk_member;

typedef enum lk_round_kind {
  LK_NO_ROUND,
  LK_BACKWARD_ROUND,
  LK_SYNC_ROUND,
  LK_COUNTS_ROUND /* only ever announced in a roll call */
} lk_round_kind;

/* What the ranks must agree on. It travels with each bucket, or a rank that skipped a backward would pair
 * with its peers' previous one. */
typedef struct lk_round_label {
  int64_t kind, number;
  int64_t step;   /* or 0 on a rank that takes none, and is sent the weights instead */
  int64_t digest; /* of the layout, and of the parameters that take part */
} lk_round_label;

typedef struct lk_recorded_round lk_recorded_round;

/* One reduction of all the buckets. */
typedef struct lk_round {
  lk_round_label label;
  int source, active, contributors; /* the lowest active rank, and two counts of ranks */
  bool is_shadow;                   /* this rank has run out of data */
  bool opened;                      /* any roll call is over */
  bool is_abandoned;                /* this rank's backward has failed, so its buckets hold nothing of use */
  bool has_failed;                  /* in a way that the whole group knows */
  bool is_out_of_step;              /* a collective failed, so starting another would only add to that */
  bool has_voted, is_outvoted;      /* this rank has voted; the count has shown that some rank did */
  int launched, awaited;
  int ready_members; /* of the next bucket */
  lk_work *map_work, *ballot_work;
  char *reason;             /* for this rank's vote of LK_VOTE_ERROR */
  uint64_t failures_before; /* the job's count of failed calls, at the beginning */
  double started, launched_at;
  lk_recorded_round *recorded; /* NULL outside a recorded step */
} lk_round;

typedef struct lk_round_count {
  uint32_t generation;
  int64_t count; /* so far, failed or not */
} lk_round_count;

typedef struct lk_flight {
  lk_work *work;
  lk_tensor *compressed;
} lk_flight;

/* The marks are the slots' `unreduced`, which last through a no_sync window. */
typedef struct lk_used_map {
  int32_t *counts;
  lk_tensor *summed; /* beside the last bucket */
  bool is_unread;    /* `summed` is newer than `counts` */
} lk_used_map;

typedef struct lk_join {
  int depth; /* 1 + the number of joins around it, or 0 outside one */
  bool divide_by_active;
  int finisher;
} lk_join;

struct lk_reducer {
  lk_observer observer; /* first, so that its callbacks can cast it back */
  long references;
  int number; /* among this group's wrappers, from 1 */
  lk_reducer_options options;
  lk_averaging averaging;
  int count;
  lk_member *members;
  lk_tensor_list parameters;
  lk_bucket_layout layout;
  int *order;         /* from which the layout was made */
  bool is_rebuilt;    /* that order is final */
  lk_flight *flights; /* by bucket */
  lk_used_map used;
  float *votes;           /* this rank's ballot */
  bool has_unread_ballot; /* a device has been asked to raise the alarm if it holds a vote */
  struct lk_means *means; /* NULL if its means are not weighted */
  lk_join join;
  lk_round round;
  lk_round_count rounds[2]; /* the script's, and those that were typed */
  lk_reducer_stats stats;
  LIST_ENTRY(lk_reducer) in_all;
};

LIST_HEAD(lk_reducer_list, lk_reducer);
extern struct lk_reducer_list lk_reducers;

static inline lk_grad_slot *lk_slot_of(const lk_member *member) { return &lk_node_leaf(member->leaf)->slot; }

static inline lk_member *lk_member_at(const lk_reducer *reducer, const lk_bucket *bucket, int place) {
  return &reducer->members[reducer->layout.members[bucket->first + place]];
}

/* reducer.c */

/* Fails if a parameter has lost its slot. */
lk_status lk_reducer_check_slot(const lk_reducer *reducer, const lk_member *member);
lk_status lk_reducer_check_idle(const lk_reducer *reducer);
void lk_reducer_discard_gradients(lk_reducer *reducer);

/* layout.c */

/* In reverse order of the parameters, which is how backward mostly meets them. */
lk_status lk_layout_first(lk_reducer *reducer);
/* Collective: in the order in which the round's source finished them. `run` is NULL in a shadow. */
lk_status lk_layout_rebuild(lk_reducer *reducer, const lk_run *run);

/* round.c. A round is begun, its buckets are launched or it is abandoned, it is settled, and it is ended. */

/* The members' `used` must be set. */
void lk_round_begin(lk_reducer *reducer, lk_round_kind kind);
lk_status lk_round_launch_next(lk_reducer *reducer);
lk_status lk_round_abandon(lk_reducer *reducer, const char *reason);
lk_status lk_round_settle(lk_reducer *reducer);
lk_status lk_round_end(lk_reducer *reducer, const lk_run *run, bool succeeded);
/* All that follows the beginning, for a round with no backward. */
lk_status lk_round_complete(lk_reducer *reducer);
/* The purpose of one of the round's collectives. */
typedef struct lk_purpose {
  char text[96];
} lk_purpose;
lk_purpose lk_round_purpose(const lk_reducer *reducer, const char *part);

/* recorded.c */

/* Before each bucket is filled. It fails for a round that no replay could repeat. */
lk_status lk_round_record(lk_reducer *reducer);
void lk_round_record_purpose(lk_recorded_round *recorded, const char *part, const lk_purpose *purpose);

/* averaging.c */

lk_status lk_averaging_start(lk_reducer *reducer, int bucket);
lk_status lk_averaging_finish(lk_reducer *reducer, int bucket);

/* used_map.c */

bool lk_used_map_is_summed(const lk_reducer *reducer);
lk_status lk_used_map_start(lk_reducer *reducer);
/* Whether a peer may have a gradient that this rank lacks. */
bool lk_used_map_is_needed(const lk_reducer *reducer);
/* Gives its average to each parameter that some rank used. */
lk_status lk_used_map_apply(lk_reducer *reducer);

/* ballot.c */

typedef enum lk_vote {
  LK_VOTE_ERROR,
  LK_VOTE_UNUSED,
  LK_VOTE_CHANGED,
  LK_VOTE_NOT_FINITE,
  LK_VOTE_COUNT
} lk_vote;

int64_t lk_ballot_length(const lk_reducer *reducer);
/* `member` is the parameter concerned, or NULL. */
void lk_ballot_vote(lk_reducer *reducer, lk_vote vote, const lk_member *member);
/* The first reason is kept. */
void lk_ballot_vote_error(lk_reducer *reducer, const char *reason);
/* This rank's flag for LK_VOTE_ERROR, in the memory of the ballot's device. A kernel may set it before the
 * ballot is cast. */
void *lk_ballot_error_flag(const lk_reducer *reducer);
/* Just before the last bucket starts. */
lk_status lk_ballot_cast(lk_reducer *reducer);
/* Waits for the result, and fails if anyone has voted. */
lk_status lk_ballot_count(lk_reducer *reducer);
/* Leaves that to the device, and to the next wait for it. */
lk_status lk_ballot_count_later(lk_reducer *reducer);
lk_status lk_ballot_clear(lk_reducer *reducer);

/* join.c */

/* For an active rank: announces its round, and learns who else is active. */
lk_status lk_join_announce(lk_reducer *reducer);
/* For an active rank: announces that the counts of means are about to be compared. */
lk_status lk_join_announce_counts(lk_reducer *reducer);
/* Once the buckets have been averaged. */
lk_status lk_join_restore_carried(lk_reducer *reducer);
