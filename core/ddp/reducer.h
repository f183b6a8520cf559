/* Averages gradients across a group while backward runs. Forward only tags its outputs; a backward that
 * reaches a tag reduces every parameter, bucket by bucket, as their gradients become ready. If it fails on
 * one rank it fails on all, and they discard their gradients. */
#pragma once

#include "base/scope.h"
#include "ddp/monitor.h"

LK_BEGIN_C

typedef struct lk_reducer lk_reducer;

/* The embedder's part in a reduction. `id` is its name for the reducer, and any function may be NULL. */
typedef struct lk_reducer_callbacks {
  int64_t id;
  /* With LK_AVERAGE_BY_HOOK: between them, these two average a bucket in place. */
  lk_status (*start_bucket)(int64_t id, int bucket, lk_tensor *gradients);
  lk_status (*finish_bucket)(int64_t id, int bucket);
  /* Before the ballot is cast, on each rank that has data, to give the monitor its facts and buffers. */
  lk_status (*prepare_digests)(int64_t id, int source);
  /* After the buckets, on every rank, for collectives of its own. `source` is the lowest rank that still has
   * data, and `all_active` says whether every rank does. */
  lk_status (*after_buckets)(int64_t id, int source, bool all_active);
} lk_reducer_callbacks;

typedef struct lk_reducer_options {
  lk_group *group;
  size_t bucket_bytes;
  bool allow_unsynced_step;
  bool find_unused_parameters; /* a parameter may get no gradient */
  bool static_graph;           /* the same, but each rank must always use the same ones */
  bool check_finite;           /* a NaN or an infinity in a rank's own gradients fails the backward */
  bool averages_ranks;         /* each rank's loss has equal weight, whatever the counts of its means */
  lk_monitor *monitor;         /* NULL, or one of the same group and parameters, which the reducer retains */
  lk_reducer_callbacks callbacks;
} lk_reducer_options;

/* Every rank must give the same distinct leaves in the same order. It does not make their values equal. */
lk_status lk_reducer_new(const lk_tensor_list *parameters, const char *const *names,
                         const lk_reducer_options *options, lk_reducer **out);
/* It lives on while a graph holds one of its tags. */
void lk_reducer_release(lk_reducer *reducer);

/* Gives an alias of a model's output through which backward reduces; or the output itself, if it cannot. */
lk_status lk_reducer_tag(lk_reducer *reducer, lk_tensor *output, lk_tensor **out);
/* Collective. Reduces the gradients that have accumulated or been assigned, with no backward. */
lk_status lk_reducer_sync(lk_reducer *reducer);

/* While a scope with this key is open, forward makes no tag and backward ignores them. */
const void *lk_reducer_scope_key(const lk_reducer *reducer);
#define LK_NO_SYNC(reducer) LK_SCOPE(lk_reducer_scope_key(reducer), 1)

typedef enum lk_averaging {
  LK_AVERAGE_EXACTLY,
  LK_AVERAGE_IN_BFLOAT16,
  LK_AVERAGE_IN_FLOAT16,
  LK_AVERAGE_BY_HOOK
} lk_averaging;

/* It can be changed from LK_AVERAGE_EXACTLY once, and every rank must do so. */
lk_status lk_reducer_set_averaging(lk_reducer *reducer, lk_averaging averaging);

/* Between these two, the ranks may run different numbers of backwards. */
lk_status lk_reducer_begin_join(lk_reducer *reducer, bool divide_by_active);
void lk_reducer_end_join(lk_reducer *reducer);
/* For a rank that has run out of data: takes part in the others' reductions until all have. `finisher` is a
 * rank that took every step, or -1 if they all did. */
lk_status lk_reducer_await_others(lk_reducer *reducer, int *finisher);

/* Whether no reducer is in a backward or a join, so that a step may be recorded or replayed. */
bool lk_reducers_are_at_rest(void);
/* Just before a step is recorded. */
lk_status lk_reducers_prepare_capture(void);

typedef struct lk_reducer_stats {
  uint64_t reductions, rebuilds, backwards;
  double backward_seconds; /* in backwards that reduced, up to the last launch */
  double wait_seconds;     /* after that, waiting for the buckets */
} lk_reducer_stats;

typedef struct lk_bucket_contents {
  const int *parameters; /* valid until the next backward */
  int count;
  size_t bytes;
} lk_bucket_contents;

/* The reductions between comparisons of the ranks' parameters that the job asks for, or 0. */
int64_t lk_replica_check_interval(void);

lk_reducer_stats lk_reducer_get_stats(const lk_reducer *reducer);
/* Buckets are numbered in launch order. */
int lk_reducer_bucket_count(const lk_reducer *reducer);
lk_bucket_contents lk_reducer_bucket(const lk_reducer *reducer, int index);
/* The order of parameters from which the buckets were rebuilt, or NULL before that. The layout changes how
 * sums are rounded, so a run that resumes exactly sets it, on every rank. An empty order undoes that. */
const int *lk_reducer_final_order(const lk_reducer *reducer);
lk_status lk_reducer_set_final_order(lk_reducer *reducer, const int *order, int count);
/* For each parameter, how many ranks used it in the last reduction. Borrowed. It may wait for the device. */
lk_status lk_reducer_used_map(lk_reducer *reducer, const int32_t **counts, int *count);

LK_END_C
