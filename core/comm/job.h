/* The memory that the ranks of one host share: an unlinked file that the launcher makes and they inherit. Its
 * head says how each rank is doing, and groups take regions from the rest. */
#pragma once

#include "comm/activity.h"
#include "comm/collective.h"
#include "comm/settings.h"
#include "comm/trail.h"

#include <stdatomic.h>

/* What a rank inherits. The variable holds its rank. */
enum { LK_JOB_MEMORY_FD = 3, LK_JOB_CONTROL_FD = 4 };
#define LK_JOB_VARIABLE "LOCKSTEP_RANK"

/* It changes with the layout of anything that ranks share or exchange. */
#define LK_JOB_MAGIC UINT64_C(0x4c4b4a4f42000007)

/* A signal that comes again so soon is the same request, and not a second one. */
#define LK_SIGNAL_ECHO_SECONDS 0.03

typedef enum lk_rank_state { LK_RANK_RUNNING, LK_RANK_FINISHED, LK_RANK_FAILED } lk_rank_state;

typedef struct lk_rank_status {
  _Alignas(64) atomic_int state; /* FAILED is set only once the cause has been recorded */
  atomic_int blames;             /* 1 + the rank whose end made this one fail, or 0 */
  atomic_int core;               /* 1 + the core on which it was last seen, or 0 */
  atomic_bool finishing;         /* its script has ended, so it will post nothing more */
  atomic_int grace_ms;           /* that its script wants between a signal to stop and SIGKILL, or 0 */
  atomic_int ending;             /* 1 + its exit status, or minus a signal, once it has gone */
  atomic_uint bell, sleepers;
  _Alignas(64) lk_activity activity;
  _Alignas(64) lk_trail trail;
} lk_rank_status;

typedef struct lk_job_settings {
  int size;
  int threads; /* for each rank, or 0 to leave that to OpenMP */
  int columns; /* that a rank's output has on the launcher's terminal, or 0 if that is none */
  int gpus;    /* that the ranks take in turn, or 0 for the CPU */
  double timeout;
  lk_diagnosis_settings diagnosis;
  lk_host_settings hosts;
} lk_job_settings;

/* The first failure that no launcher of this host has seen for itself. */
typedef struct lk_cause {
  int32_t rank;
  int32_t blames; /* see lk_job_blame; -1 for nobody */
  char text[2 * LK_ERROR_CAPACITY];
} lk_cause;

typedef struct lk_job_head {
  uint64_t magic;
  lk_job_settings settings;
  _Atomic double
      resumed_at; /* when the launcher last continued the ranks after Ctrl-Z; waits count from then */
  atomic_bool cause_claimed, cause_written;
  lk_cause cause;
  lk_rank_status ranks[LK_MAX_RANKS];
} lk_job_head;

/* For the launcher. */
lk_status lk_job_create(const lk_job_settings *settings, int *fd, lk_job_head **out);
void lk_job_destroy(int fd, lk_job_head *head);
void lk_job_mark(lk_job_head *head, int rank, lk_rank_state state);

/* The GPUs to use when nobody has chosen a device. It fails if this host should have some, but CUDA does not
 * work. */
lk_status lk_job_default_gpu_count(int *gpus);

/* NULL while there is none. */
const lk_cause *lk_job_cause(const lk_job_head *head);

/* For ranks that meet without a launcher. They settle which ranks are on their host, from which a
 * `local_rank` of -1 is counted. Then one of those makes the memory, and all adopt it. */
lk_status lk_job_settle(int rank, int size, const bool *local, int local_rank);
lk_status lk_job_create_own(int size, int *fd);
lk_status lk_job_adopt(int fd);
/* Marks a rank as failed. The cause is kept if it is the first, and names a rank. */
void lk_job_fail(int rank, const lk_cause *cause);

/* For a rank. */
lk_job_head *lk_job(void);
double lk_job_timeout(void);
/* Updates this rank's `core`, and returns it. */
int lk_job_note_core(void);
/* This rank among those of its host, once the world group exists. */
int lk_job_local_rank(void);
/* Whether a rank is on this host. The status and rows of any other are copies, which lag a little. */
bool lk_job_is_local(int rank);
bool lk_job_spans_hosts(void);
/* Every rank reserves the same regions in the same order, so they agree on offsets without talking. */
size_t lk_job_reserve(size_t bytes);
lk_status lk_job_map(size_t offset, size_t bytes, void **out);

static inline size_t lk_whole_pages(size_t bytes) { return LK_CEIL_DIV(bytes, 65536) * 65536; }

/* Wakes a rank that may be sleeping on something the caller has just published. */
void lk_bell_ring(lk_rank_status *rank);
/* Sleeps until this rank's bell rings, unless `has_news`, which is asked once a ring can no longer
 * be missed. */
void lk_bell_sleep(double seconds, bool (*has_news)(void *), void *data);
