#include "comm/hosts/bridge.h"

#include "base/threads.h"
#include "comm/hosts/porter.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const double tick_seconds = 0.05, farewell_seconds = 2, culprit_seconds = 0.3;

static struct {
  const lk_roster *roster; /* NULL until every link is up */
  pid_t process;
  lk_address address;
  lk_wire home; /* to this host's porter, unless that is this rank or a launcher watches over both */
  pthread_mutex_t lock;
  lk_wire abroad[LK_MAX_RANKS];     /* by porter; the rest have no socket */
  lk_step_update step;              /* a copy, since any thread may post */
  int64_t steps_told[LK_MAX_RANKS]; /* by porter */
  atomic_bool has_ended;
} bridge = {.lock = PTHREAD_MUTEX_INITIALIZER};

static lk_rank_status *own_status(void) { return &lk_job()->ranks[lk_job_rank()]; }

void lk_bridge_note_trail(const lk_trail *trail) {
  if (!lk_job_spans_hosts()) return;
  pthread_mutex_lock(&bridge.lock);
  bridge.step = (lk_step_update){trail->steps, trail->step_site};
  pthread_mutex_unlock(&bridge.lock);
}

static void tell(int porter, lk_update type, lk_bytes update) {
  if (type == LK_POST && bridge.steps_told[porter] != bridge.step.steps) {
    bridge.steps_told[porter] = bridge.step.steps;
    lk_wire_send(&bridge.abroad[porter], LK_STEP, LK_BYTES_OF(bridge.step));
  }
  lk_wire_send(&bridge.abroad[porter], type, update);
}

void lk_bridge_send(const lk_board *board, lk_update type, lk_bytes update) {
  if (!lk_job_spans_hosts() || board->ranks[board->index] != lk_job_rank()) return;
  bool told[LK_MAX_RANKS] = {0};
  pthread_mutex_lock(&bridge.lock);
  for (int member = 0; member < board->size; member++) {
    int porter = bridge.roster->porters[board->ranks[member]];
    if (!told[porter] && bridge.abroad[porter].fd >= 0) tell(porter, type, update);
    told[porter] = true;
  }
  pthread_mutex_unlock(&bridge.lock);
}

/* A link that is backed up gets no status, so that it cannot fill with them. Returns whether all got it. */
static bool send_status(const lk_status_update *update) {
  bool all = true;
  pthread_mutex_lock(&bridge.lock);
  for (int porter = 0; porter < bridge.roster->size; porter++) {
    lk_wire *wire = &bridge.abroad[porter];
    if (wire->fd < 0) continue;
    bool is_clear = lk_wire_flush(wire);
    if (is_clear && update) lk_wire_send(wire, LK_STATUS, LK_BYTES_OF(*update));
    all = all && (is_clear || wire->error);
  }
  pthread_mutex_unlock(&bridge.lock);
  return all;
}

static bool job_is_over(void) {
  bool all_finished = true;
  for (int rank = 0; rank < lk_job_size(); rank++) {
    int state = atomic_load(&lk_job()->ranks[rank].state);
    if (state == LK_RANK_FAILED) return true;
    all_finished = all_finished && state == LK_RANK_FINISHED;
  }
  return all_finished;
}

static void *watch(void *unused) {
  lk_status_update now = {0};
  uint64_t version = 0;
  bool unsent = false;
  const lk_roster *roster = bridge.roster;
  /* Nothing is ever written to `home`, so it becomes readable only by closing. */
  while (!lk_socket_await(bridge.home.fd, POLLIN, lk_clock_now() + tick_seconds)) {
    uint64_t before = version + (uint64_t)now.finishing; /* both only grow */
    now.finishing = atomic_load(&own_status()->finishing);
    lk_activity_read(&own_status()->activity, &version, &now.facts);
    unsent = unsent || version + (uint64_t)now.finishing != before;
    if (send_status(unsent ? &now : NULL)) unsent = false;
  }
  if (!job_is_over()) lk_porter_mourn(roster, roster->porters[roster->rank], &bridge.home);
  return unused;
}

static void announce_end(const lk_end_update *update) {
  double deadline = lk_clock_now() + farewell_seconds;
  pthread_mutex_lock(&bridge.lock);
  for (int porter = 0; porter < lk_job_size(); porter++) {
    if (bridge.abroad[porter].fd >= 0) lk_wire_send(&bridge.abroad[porter], LK_END, LK_BYTES_OF(*update));
  }
  for (int porter = 0; porter < lk_job_size(); porter++) {
    if (bridge.abroad[porter].fd >= 0) lk_wire_drain(&bridge.abroad[porter], deadline);
  }
  pthread_mutex_unlock(&bridge.lock);
}

/* Whether this rank's error only follows from another's failure, which may be a moment behind it. */
static bool is_victim_of(int blamed) {
  if (blamed < 0 || blamed == lk_job_rank()) return false;
  const atomic_int *state = &lk_job()->ranks[blamed].state;
  double deadline = lk_clock_now() + culprit_seconds;
  while (atomic_load(state) == LK_RANK_RUNNING && lk_clock_now() < deadline) lk_clock_sleep(1e-3);
  return atomic_load(state) == LK_RANK_FAILED;
}

void lk_bridge_report_failure(const char *report) {
  static lk_end_update update = {.failed = true};
  if (!bridge.roster || atomic_exchange(&bridge.has_ended, true)) return;
  int blamed = atomic_load(&own_status()->blames) - 1;
  bool victim = is_victim_of(blamed);
  const lk_cause *first = lk_job_cause(lk_job());
  if (first) {
    update.cause = *first;
  } else {
    update.is_victim = victim;
    update.cause.rank = lk_job_rank();
    update.cause.blames = blamed;
    snprintf(update.cause.text, sizeof update.cause.text, "%s", report);
  }
  announce_end(&update);
  /* A launcher must hear of a failure before the other ranks do. */
  if (!lk_job_is_launched()) lk_job_fail(lk_job_rank(), &update.cause);
}

static void leave(int exit_status, void *unused) {
  (void)unused;
  if (getpid() != bridge.process) return; /* a fork */
  if (exit_status != 0) {
    char report[48];
    snprintf(report, sizeof report, "it exited with status %d", exit_status);
    lk_bridge_report_failure(report);
  }
  if (atomic_exchange(&bridge.has_ended, true)) return;
  static const lk_end_update finished;
  fflush(NULL);
  announce_end(&finished);
  lk_job_mark(lk_job(), lk_job_rank(), LK_RANK_FINISHED);
  /* A porter still has its duties, and across hosts any rank's last bytes may be on their way. */
  bool is_needed = lk_job_spans_hosts() || lk_job_rank() == 0;
  for (int64_t attempt = 0; is_needed && !job_is_over(); attempt++) lk_clock_back_off(attempt, tick_seconds);
}

static lk_status dial(const lk_roster *roster, int porter, const lk_address *door, double deadline) {
  bool local = lk_roster_is_local(roster, porter);
  lk_wire *wire = local ? &bridge.home : &bridge.abroad[porter];
  int32_t rank = roster->rank;
  LK_TRY(lk_door_knock(door, deadline, false, wire));
  lk_wire_send(wire, LK_ARRIVE, LK_BYTES_OF(rank));
  if (!lk_wire_drain(wire, deadline)) return LK_FAIL(LK_ERROR_COMM, "%s", lk_wire_problem(wire));
  if (!local) {
    if (!bridge.address.length || lk_address_is_loopback(&bridge.address))
      bridge.address = lk_address_of_socket(wire->fd);
    return LK_OK;
  }
  int memory_fd = lk_socket_receive_file(wire->fd, deadline);
  return memory_fd < 0 ? LK_FAIL(LK_ERROR_COMM, "it did not share the job's memory")
                       : lk_job_adopt(memory_fd);
}

lk_status lk_bridge_start(const lk_roster *roster, const lk_address *doors, double deadline) {
  bridge.home = LK_NO_WIRE;
  for (int porter = 0; porter < roster->size; porter++) {
    bridge.abroad[porter] = LK_NO_WIRE;
    if (!doors[porter].length || dial(roster, porter, &doors[porter], deadline) == LK_OK) continue;
    lk_error_prefix("cannot link to rank %d on %s", porter, roster->cards[porter].host_name);
    return LK_ERROR_COMM;
  }
  const char *interface = getenv(LK_INTERFACE_VARIABLE);
  if (interface && bridge.address.length) LK_TRY(lk_address_of_interface(interface, &bridge.address));
  bridge.roster = roster;
  bridge.process = getpid();
  if (on_exit(leave, NULL) != 0) return LK_FAIL(LK_ERROR_MEMORY, "out of memory");
  return lk_thread_start("lk-bridge", watch, NULL);
}

lk_address lk_bridge_address(void) { return bridge.address; }
