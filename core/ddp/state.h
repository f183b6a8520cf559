/* The inside of a reducer, and what the files of this folder do to it. */
#pragma once

#include "autograd/leaf.h"
#include "autograd/observer.h"
#include "ddp/buckets.h"
#include "ddp/monitor_state.h"
#include "ddp/reducer.h"

#include <sys/queue.h>

typedef enum lk_static_usage { LK_USAGE_UNKNOWN, LK_USAGE_USED, LK_USAGE_UNUSED } lk_static_usage;

typedef struct lk_ddp_parameter {
  lk_node *leaf;
  char *name;
  lk_static_usage static_usage; /* for static_graph: what the first backward that expected it did */
  bool expected;                /* in this round: it was trainable at the forward of a tag that was reached */
  bool reached;                 /* in this round, or in the no_sync window before it */
  bool used; /* in this round: this rank has a gradient of its own for it, if only a nil one */
} lk_ddp_parameter;

typedef enum lk_reduction_kind {
  LK_NOT_REDUCING,
  LK_REDUCING_IN_BACKWARD,
  LK_REDUCING_IN_SYNC,
  LK_COMPARING_COUNTS /* only ever announced in a roll call */
} lk_reduction_kind;

/* What the ranks must agree on. It travels with each bucket, or a rank that skipped a backward would pair
 * with its peers' previous one. */
typedef struct lk_reduction_label {
  int64_t kind, number;
  int64_t step;   /* or 0 on a rank that takes none, and is sent the weights instead */
  int64_t digest; /* of the layout, and of the parameters that take part */
} lk_reduction_label;

typedef struct lk_recorded_reduction lk_recorded_reduction;

/* One reduction of all the buckets. */
typedef struct lk_ddp_reduction {
  lk_reduction_label label;
  int source, active, contributors; /* the lowest active rank, and two counts of ranks */
  bool is_shadow;                   /* this rank has run out of data */
  bool opened;                      /* any roll call is over */
  bool is_abandoned;                /* this rank's backward has failed, so its buckets hold nothing of use */
  bool has_failed;                  /* in a way that the whole group knows */
  bool is_out_of_step;              /* a collective failed, so starting another would only add to that */
  bool has_own_error, has_group_error; /* this rank has voted; the count has shown that some rank did */
  int launched, awaited;
  int ready_parameters; /* of the next bucket */
  lk_work *map_work, *tail_work;
  char *reason;             /* for this rank's vote of LK_FLAG_FAILED */
  uint64_t failures_before; /* the job's count of failed calls, at the beginning */
  double started, launched_at;
  lk_recorded_reduction *recorded; /* NULL outside a recorded step */
} lk_ddp_reduction;

typedef struct lk_reduction_count {
  uint32_t generation;
  int64_t count; /* so far, failed or not */
} lk_reduction_count;

typedef struct lk_bucket_work {
  lk_work *work;
  lk_tensor *compressed;
} lk_bucket_work;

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
  lk_ddp_parameter *params;
  lk_tensor_list tensors;
  lk_bucket_layout layout;
  int *order;                   /* from which the layout was made */
  bool is_rebuilt;              /* that order is final */
  lk_bucket_work *bucket_works; /* by bucket */
  lk_used_map used;
  float *own_flags;         /* this rank's ballot */
  bool has_unchecked_flags; /* a device has been asked to raise the alarm if it holds a vote */
  struct lk_means *means;   /* NULL if its means are not weighted */
  lk_join join;
  lk_ddp_reduction reduction;
  lk_reduction_count reduction_counts[2]; /* the script's, and those that were typed */
  lk_reducer_stats stats;
  LIST_ENTRY(lk_reducer) in_all;
};

LIST_HEAD(lk_reducer_list, lk_reducer);
extern struct lk_reducer_list lk_reducers;

static inline lk_grad_slot *lk_slot_of(const lk_ddp_parameter *param) {
  return &lk_node_leaf(param->leaf)->slot;
}

static inline lk_ddp_parameter *lk_bucket_parameter(const lk_reducer *reducer, const lk_bucket *bucket,
                                                    int place) {
  return &reducer->params[reducer->layout.indices[bucket->first + place]];
}

/* reducer.c */

/* Fails if a parameter has lost its slot. */
lk_status lk_reducer_check_slot(const lk_reducer *reducer, const lk_ddp_parameter *param);
lk_status lk_reducer_check_idle(const lk_reducer *reducer);
void lk_reducer_discard_gradients(lk_reducer *reducer);

/* layout.c */

/* In reverse order of the parameters, which is how backward mostly meets them. */
lk_status lk_layout_first(lk_reducer *reducer);
/* Collective: in the order in which the round's source finished them. `run` is NULL in a shadow. */
lk_status lk_layout_rebuild(lk_reducer *reducer, const lk_run *run);

/* round.c. A round is begun, its buckets are launched or it is abandoned, it is settled, and it is ended. */

/* The members' `used` must be set. */
void lk_reduction_begin(lk_reducer *reducer, lk_reduction_kind kind);
lk_status lk_reduction_launch_bucket(lk_reducer *reducer);
lk_status lk_reduction_abandon(lk_reducer *reducer, const char *reason);
lk_status lk_reduction_finish(lk_reducer *reducer);
lk_status lk_reduction_end(lk_reducer *reducer, const lk_run *run, bool succeeded);
/* All that follows the beginning, for a round with no backward. */
lk_status lk_reduction_run(lk_reducer *reducer);
/* The purpose of one of the round's collectives. */
typedef struct lk_purpose {
  char text[96];
} lk_purpose;
lk_purpose lk_reduction_purpose(const lk_reducer *reducer, const char *part);

/* recorded.c */

/* Before each bucket is filled. It fails for a round that no replay could repeat. */
lk_status lk_reduction_record(lk_reducer *reducer);
void lk_reduction_record_purpose(lk_recorded_reduction *recorded, const char *part,
                                 const lk_purpose *purpose);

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

typedef enum lk_flag_kind {
  LK_FLAG_FAILED,
  LK_FLAG_UNUSED,
  LK_FLAG_USAGE_CHANGED,
  LK_FLAG_NOT_FINITE,
  LK_FLAG_KINDS
} lk_flag_kind;

int64_t lk_error_flags_length(const lk_reducer *reducer);
/* `member` is the parameter concerned, or NULL. */
void lk_error_flags_set(lk_reducer *reducer, lk_flag_kind kind, const lk_ddp_parameter *param);
/* The first reason is kept. */
void lk_error_flags_set_failed(lk_reducer *reducer, const char *reason);
/* This rank's flag for LK_FLAG_FAILED, in the memory of the ballot's device. A kernel may set it before the
 * ballot is cast. */
void *lk_error_flags_failed_address(const lk_reducer *reducer);
/* Just before the last bucket starts. */
lk_status lk_error_flags_write(lk_reducer *reducer);
/* Waits for the result, and fails if anyone has voted. */
lk_status lk_error_flags_check(lk_reducer *reducer);
/* Leaves that to the device, and to the next wait for it. */
lk_status lk_error_flags_check_later(lk_reducer *reducer);
lk_status lk_error_flags_clear(lk_reducer *reducer);

/* join.c */

/* For an active rank: announces its round, and learns who else is active. */
lk_status lk_join_announce(lk_reducer *reducer);
/* For an active rank: announces that the counts of means are about to be compared. */
lk_status lk_join_announce_counts(lk_reducer *reducer);
/* Once the buckets have been averaged. */
lk_status lk_join_restore_carried(lk_reducer *reducer);
