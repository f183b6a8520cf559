#include "comm/progress.h"

#include "base/threads.h"
#include "comm/attention.h"
#include "comm/control.h"
#include "comm/epoch.h"
#include "comm/history.h"
#include "comm/lane.h"
#include "comm/stall.h"

#include <pthread.h>
#include <sched.h>
#include <string.h>

/* A wait spins and then sleeps, since waking takes far longer than a small collective. It never yields: on a
 * busy machine that gives a whole time slice away. */
static const double spin_seconds = 500e-6, background_spin_seconds = 50e-6;
static const double sleep_seconds = 0.05, queued_sleep_seconds = 100e-6;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool script_wants_lock;
static lk_lane *lanes;

/* A mutex is not fair, so the communication thread stands back for this. */
static void lock_for_script(void) {
  if (pthread_mutex_trylock(&lock) == 0) return;
  atomic_store(&script_wants_lock, true);
  pthread_mutex_lock(&lock);
  atomic_store(&script_wants_lock, false);
}

/* Spinning would keep the core from the very rank that is awaited. */
static bool core_is_shared(void) {
  static int cores;
  if (cores == 0) cores = lk_core_count();
  if (lk_job_size() > cores) return true;
  int own = lk_job_note_core(), sharing = 0;
  for (int rank = 0; rank < lk_job_size(); rank++) sharing += atomic_load(&lk_job()->ranks[rank].core) == own;
  return sharing > 1;
}

static void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

/* Allocating may run the collector, which must find no lock held. */
static void prepare_unlocked(lk_work *work) {
  pthread_mutex_unlock(&lock);
  lk_status status = lk_work_prepare(work);
  lock_for_script();
  work->prepared = status == LK_OK;
  if (work->prepared) return;
  lk_work_fail(work, status);
  if (work->lane->board.size > 1) lk_lane_drop_out(work->lane); /* the peers are already under way */
}

static bool advance_for_script(void) {
  bool changed = false;
  lock_for_script();
  for (lk_lane *lane = lanes; lane; lane = lane->next) {
    if (lk_lane_is_idle(lane) && !lane->broken) continue;
    changed = lk_lane_advance(lane, true) || changed;
    lk_work *unprepared = lk_lane_unprepared(lane);
    if (unprepared) prepare_unlocked(unprepared);
    changed = changed || unprepared;
  }
  pthread_mutex_unlock(&lock);
  return changed;
}

static bool advance_in_background(void *unused) {
  (void)unused;
  while (atomic_load(&script_wants_lock)) sched_yield();
  bool changed = false;
  pthread_mutex_lock(&lock);
  for (lk_lane *lane = lanes; lane; lane = lane->next)
    changed = (lane->first && lk_lane_advance(lane, false)) || changed;
  pthread_mutex_unlock(&lock);
  return changed;
}

static void *communicate(void *unused) {
  for (double idle_since = 0;;) {
    if (advance_in_background(unused))
      idle_since = lk_clock_now();
    else if (lk_clock_now() - idle_since < background_spin_seconds)
      relax();
    else
      lk_bell_sleep(1, advance_in_background, NULL);
  }
  return NULL;
}

/* LOCKSTEP_COMM_THREAD=1 or 0 overrides the choice. */
static lk_status start_thread_if_a_core_is_free(void) {
  static bool decided;
  if (decided) return LK_OK;
  decided = true;
  const char *choice = getenv("LOCKSTEP_COMM_THREAD");
  bool mostly_sleeps = lk_job_spans_hosts(); /* it only hands calls over to Gloo */
  bool free_core = lk_job_size() > 1 && lk_job_size() * (lk_thread_count() + 1) <= lk_core_count();
  return (choice ? strcmp(choice, "0") != 0 : free_core || mostly_sleeps)
             ? lk_thread_start("lk-comm", communicate, NULL)
             : LK_OK;
}

typedef struct waiting {
  lk_lane *lane;
  lk_work *work;     /* NULL to wait until the lane is idle */
  double idle_since; /* or 0 just after progress */
} waiting;

static bool is_over(const waiting *wait) {
  if (wait->work) return atomic_load(&wait->work->finished);
  lock_for_script();
  bool over = lk_lane_is_idle(wait->lane);
  pthread_mutex_unlock(&lock);
  return over;
}

/* The wait inside which the embedder is running. One for a device has no lane. */
static const waiting *attended;
static uint32_t attended_epoch;

static lk_status attend(const waiting *wait) {
  const waiting *outer = attended;
  uint32_t outer_epoch = attended_epoch;
  double start = lk_clock_now();
  attended = wait;
  attended_epoch = wait->lane ? wait->lane->board.name.epoch : lk_job_epoch();
  lk_status status = lk_attention_give();
  attended = outer;
  attended_epoch = outer_epoch;
  if (lk_clock_now() > start + sleep_seconds) lk_stall_excuse();
  return status;
}

bool lk_job_current_wait(lk_wait *wait, uint32_t *epoch) {
  if (!attended) return false;
  *wait = (lk_wait){0};
  *epoch = attended_epoch;
  lock_for_script();
  lk_stall_describe(attended->lane, attended->work, wait);
  pthread_mutex_unlock(&lock);
  return true;
}

static bool has_news(void *data) {
  waiting *wait = data;
  if (advance_for_script()) wait->idle_since = 0;
  return wait->idle_since == 0 || is_over(wait) || lk_attention_is_requested();
}

static void await(waiting wait) {
  bool polls = wait.work && wait.work->transport && wait.work->transport->queued; /* a device rings no bell */

  while (!is_over(&wait)) {
    if (advance_for_script()) {
      wait.idle_since = 0;
      continue;
    }
    double now = lk_clock_now();
    if (wait.idle_since == 0) {
      wait.idle_since = now;
      lk_stall_end();
    }
    double idle = now - wait.idle_since;
    if (lk_attention_is_requested()) {
      attend(&wait);
    } else if (idle < spin_seconds && !core_is_shared()) {
      relax();
    } else {
      lock_for_script();
      if (!lk_stall_is_deadlock()) lk_lane_check_peers(wait.lane);
      lk_stall_on_host(wait.lane, wait.work, idle);
      pthread_mutex_unlock(&lock);
      lk_bell_sleep(polls ? queued_sleep_seconds : sleep_seconds, has_news, &wait);
    }
  }
  lk_stall_end();
  if (polls) advance_for_script(); /* aborts the communicator, if the wait broke its lane */
}

void lk_progress_await(lk_work *work) {
  if (atomic_load(&work->finished)) return;
  LK_TRACE("wait", "wait");
  await((waiting){.lane = work->lane, .work = work});
}

void lk_progress_poll(void) {
  while (advance_for_script()) {
  }
}

bool lk_job_progress(void) {
  lk_progress_poll();
  bool is_busy = false;
  lock_for_script();
  for (const lk_lane *lane = lanes; lane; lane = lane->next)
    is_busy = is_busy || (lane->first && lane->first->agreed);
  pthread_mutex_unlock(&lock);
  return is_busy;
}

void lk_progress_break_epoch(uint32_t epoch) {
  lock_for_script();
  for (lk_lane *lane = lanes; lane; lane = lane->next) {
    if (lane->board.name.epoch != epoch) continue;
    lk_lane_break(lane);
    lk_lane_disconnect(lane);
  }
  pthread_mutex_unlock(&lock);
}

static bool has_queued_link(const lk_lane *lane) {
  for (int type = 0; type < LK_DEVICE_TYPE_COUNT; type++) {
    if (lane->links[type].device && lk_transport_for((lk_device_type)type)->queued) return true;
  }
  return false;
}

lk_status lk_progress_check_device_is_free(void) {
  lk_progress_poll();
  bool is_free = true;
  lock_for_script();
  for (const lk_lane *lane = lanes; lane; lane = lane->next)
    is_free = is_free && (lane->is_typed || !has_queued_link(lane) || lk_lane_is_idle(lane));
  pthread_mutex_unlock(&lock);
  if (is_free) return LK_OK;
  lk_job_count_failure();
  return LK_FAIL(LK_ERROR_COMM, "this rank's GPU is waiting in a collective of the paused script");
}

static lk_status check_queued_lanes(bool peers_too) {
  for (lk_lane *lane = lanes; lane; lane = lane->next) {
    if (!has_queued_link(lane) || lane->board.name.epoch != lk_job_epoch()) continue;
    if (peers_too) lk_lane_check_peers(lane);
    lk_lane_advance(lane, true);
    LK_TRY(lk_lane_status(lane));
  }
  return LK_OK;
}

/* One that lacks a peer's call, if there is any. */
static lk_lane *likeliest_queued_lane(void) {
  lk_lane *found = NULL;
  for (lk_lane *lane = lanes; lane; lane = lane->next) {
    if (has_queued_link(lane) && !lane->broken && (!found || lane->verified < lane->posted)) found = lane;
  }
  return found;
}

/* Runs while the host waits for a device, which may be stuck behind a collective. */
static lk_status watchdog(double seconds_waited) {
  bool stalled = seconds_waited > spin_seconds;
  lock_for_script();
  if (!stalled) lk_stall_confirm_deadlock();
  lk_status status = check_queued_lanes(stalled && !lk_stall_is_deadlock());
  lk_lane *suspect = status == LK_OK && stalled ? likeliest_queued_lane() : NULL;
  if (suspect) {
    lk_stall_on_device(suspect, seconds_waited);
    status = check_queued_lanes(false);
  }
  pthread_mutex_unlock(&lock);
  if (status == LK_OK && seconds_waited > sleep_seconds && lk_attention_is_requested())
    status = attend(&(waiting){0});
  if (status == LK_OK && stalled) status = lk_job_check_cancelled();
  if (status != LK_OK || !stalled) lk_stall_end();
  return status;
}

void lk_progress_check_deserted(void) {
  if (pthread_mutex_trylock(&lock) != 0) return;
  for (lk_lane *lane = lanes; lane && !lk_lane_check_deserted(lane);) lane = lane->next;
  pthread_mutex_unlock(&lock);
}

void lk_progress_watch(lk_lane *lane) {
  lock_for_script();
  lane->next = lanes;
  lanes = lane;
  pthread_mutex_unlock(&lock);
  lk_device_set_watchdog(watchdog);
}

lk_status lk_progress_submit(lk_work *work, bool async) {
  lk_lane *lane = work->lane;
  if (lane->board.size > 1) LK_TRY(lk_control_start_alone());
  if (async && work->transport && !work->transport->queued) LK_TRY(start_thread_if_a_core_is_free());
  lk_job_note_core();
  lock_for_script();
  lk_status status = lk_lane_submit(lane, work);
  pthread_mutex_unlock(&lock);
  if (async) lk_bell_ring(&lk_job()->ranks[lk_job_rank()]); /* for the communication thread */
  /* Whatever can go without the peers goes now: a small send, or a launch on a GPU. */
  if (status == LK_OK && work->call.eager) advance_for_script();
  return status;
}

/* A send or a launch on a GPU did not wait for the peers' calls, which must now be seen to match. */
static lk_status verify_all(void) {
  atomic_store(&lk_job()->ranks[lk_job_rank()].finishing, true);
  for (lk_lane *lane = lanes; lane; lane = lane->next) lk_board_ring(&lane->board);
  for (lk_lane *lane = lanes; lane; lane = lane->next) {
    if (is_over(&(waiting){.lane = lane})) continue;
    await((waiting){.lane = lane});
    LK_TRY(lk_lane_status(lane));
  }
  return LK_OK;
}

static void disconnect_all(bool abandon) {
  lock_for_script();
  for (lk_lane *lane = lanes; lane; lane = lane->next) {
    if (abandon) lk_lane_break(lane);
    lk_lane_disconnect(lane);
  }
  pthread_mutex_unlock(&lock);
  lk_history_release_events();
}

lk_status lk_progress_finish(void) {
  lk_status status = verify_all();
  for (lk_lane *lane = lanes; lane && status == LK_OK; lane = lane->next) {
    for (int type = 0; type < LK_DEVICE_TYPE_COUNT && status == LK_OK && has_queued_link(lane); type++) {
      lk_link *link = &lane->links[type];
      if (link->state) status = lk_device_synchronize(link->device);
    }
  }
  disconnect_all(status != LK_OK);
  return status;
}

void lk_job_abort(void) {
  lk_error_set("this rank is exiting");
  disconnect_all(true);
}
