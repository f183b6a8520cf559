/* Groups of ranks, and collectives. Every one goes through lk_collective_start, which checks that the ranks
 * agree. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

enum { LK_MAX_RANKS = 256 };

/* Takes this process's place in the job that the launcher made, or in a job of one. Call it once, early. */
lk_status lk_job_join(void);
/* Completes this rank's outstanding collectives. Call it before a successful exit. */
lk_status lk_job_finish(void);
/* Stops whatever this rank has queued on GPUs. Call it before any other exit. */
void lk_job_abort(void);
/* Hands the cause of this rank's failure to the launcher. False if there is none, and the caller must print
 * it. */
bool lk_job_report_failure(const char *report);

/* Whether `lockstep run` started this process. */
bool lk_job_is_launched(void);
int lk_job_rank(void);
int lk_job_size(void);
/* The width of the terminal that this rank's output reaches, or 0 if it reaches none. */
int lk_job_terminal_columns(void);
/* The device that this rank should compute on. */
lk_status lk_job_device(lk_device **out);
/* How long a collective may wait for the other ranks. */
void lk_job_set_timeout(double seconds);
/* How many collectives this rank has started. */
uint64_t lk_job_collective_count(void);

/* A group lives as long as the process. */
typedef struct lk_group lk_group;

lk_status lk_group_world(lk_group **out);
/* Collective over the world: every rank calls it, member or not. Members are ordered by rank. */
lk_status lk_group_new(const int64_t *ranks, int64_t count, lk_group **out);
int lk_group_size(const lk_group *group);
/* This rank's place in the group, or -1. */
int lk_group_index(const lk_group *group);
int lk_group_member(const lk_group *group, int index);
/* Numbers things that all members make together, such as reducers, from 1. */
int lk_group_next_number(lk_group *group);

#define LK_COLLECTIVES(X)                                                                       \
  X(LK_BARRIER, "barrier")                                                                      \
  X(LK_ALL_REDUCE, "all_reduce") /* in place */                                                 \
  X(LK_BROADCAST, "broadcast")   /* in place */                                                 \
  X(LK_REDUCE, "reduce")         /* in place on the peer */                                     \
  X(LK_ALL_GATHER, "all_gather") /* ranks may hold different numbers of rows; differentiable */ \
  X(LK_GATHER, "gather")                                                                        \
  X(LK_SCATTER, "scatter") /* only the peer needs a tensor */                                   \
  X(LK_REDUCE_SCATTER, "reduce_scatter")                                                        \
  X(LK_ALL_TO_ALL, "all_to_all")                                                                \
  X(LK_SEND, "send")                                                                            \
  X(LK_RECV, "recv")

#define LK_REDUCE_OPS(X) \
  X(LK_SUM, "sum") X(LK_AVG, "avg") X(LK_MAX_OP, "max") X(LK_MIN_OP, "min") X(LK_PRODUCT, "product")

#define LK_COMM_ENUMERATOR(value, name) value,
typedef enum lk_collective_kind { LK_COLLECTIVES(LK_COMM_ENUMERATOR) } lk_collective_kind;
typedef enum lk_reduce_op { LK_REDUCE_OPS(LK_COMM_ENUMERATOR) } lk_reduce_op;

/* Where a script made a call. */
typedef struct lk_site {
  char text[96];
} lk_site;

/* The embedder says where its script is. */
void lk_site_set_locator(void (*locate)(lk_site *site));

typedef struct lk_request {
  lk_collective_kind kind;
  lk_tensor *tensor;
  lk_reduce_op op;
  int64_t peer;        /* the source or destination, as a rank of the world */
  bool async;          /* the caller does other work before it waits */
  bool is_unasked;     /* the script's statistics and injected faults do not count it */
  const char *purpose; /* NULL, or what the call is for. Ranks must agree on it, and reports show it */
  const int64_t *rows; /* reduce_scatter: NULL for equal parts, or each member's number of rows */
  const lk_site *site; /* NULL for the locator's answer */
} lk_request;

typedef struct lk_work lk_work;

lk_status lk_collective_start(lk_group *group, const lk_request *request, lk_work **out);
/* May be repeated. On a GPU it makes the compute stream wait, not the host. `result` may be NULL; it is set
 * to the new tensor, where the collective makes one. */
lk_status lk_work_wait(lk_work *work, lk_tensor **result);
/* After the wait of a gather: how many rows each member gave. */
const int64_t *lk_work_rows(const lk_work *work);
/* Never blocks. Unfinished work goes on, and a later collective reports its failure. */
void lk_work_release(lk_work *work);

/* Starts and waits. */
lk_status lk_collective(lk_group *group, const lk_request *request, lk_tensor **result);

LK_END_C
