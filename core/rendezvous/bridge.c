#include "rendezvous/bridge.h"

#include "base/threads.h"
#include "rendezvous/host_leader.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const double tick_seconds = 0.05, linger_seconds = 2, culprit_seconds = 0.3;

static struct {
  const lk_peer_table *peers; /* It is NULL until every link is up. */
  pid_t process;
  lk_address address;
  lk_wire home; /* This links to this host's leader, unless that is this rank, or both have one launcher. */
  pthread_mutex_t lock;
  /* These link to the leaders of other hosts, by rank. The other entries have no socket. */
  lk_wire abroad[LK_MAX_RANKS];
  lk_step_update step;              /* This is a copy of the trail's step, since any thread may post. */
  int64_t steps_told[LK_MAX_RANKS]; /* Each leader was last told of this step. */
  atomic_bool has_ended;
} bridge = {.lock = PTHREAD_MUTEX_INITIALIZER};

void lk_bridge_note_trail(const lk_trail *trail) {
  if (!lk_job_spans_hosts()) return;
  pthread_mutex_lock(&bridge.lock);
  bridge.step = (lk_step_update){trail->steps, trail->step_site};
  pthread_mutex_unlock(&bridge.lock);
}

static void tell(int leader, lk_update type, lk_bytes update) {
  if (type == LK_POST && bridge.steps_told[leader] != bridge.step.steps) {
    bridge.steps_told[leader] = bridge.step.steps;
    lk_wire_send(&bridge.abroad[leader], LK_STEP, LK_BYTES_OF(bridge.step));
  }
  lk_wire_send(&bridge.abroad[leader], type, update);
}

void lk_bridge_send(const lk_board *board, lk_update type, lk_bytes update) {
  bool told[LK_MAX_RANKS] = {0};
  pthread_mutex_lock(&bridge.lock);
  for (int member = 0; member < board->size; member++) {
    int leader = bridge.peers->leaders[board->ranks[member]];
    if (!told[leader] && bridge.abroad[leader].fd >= 0) tell(leader, type, update);
    told[leader] = true;
  }
  pthread_mutex_unlock(&bridge.lock);
}

void lk_bridge_row_changed(const lk_board *board, lk_row_change change, uint64_t number) {
  if (board->ranks[board->index] != lk_job_rank()) return; /* The host leader has only copied that row. */
  const lk_board_row *row = &board->rows[board->index];
  if (change == LK_ROW_POSTED) {
    const lk_descriptor *call = &row->ring[number % LK_BOARD_DEPTH];
    lk_post_update update = {board->name, number, *call, lk_post_seal(call)};
    lk_bridge_send(board, LK_POST, LK_BYTES_OF(update));
  } else if (change == LK_ROW_VERIFIED) {
    lk_verified_update update = {board->name, number};
    lk_bridge_send(board, LK_VERIFIED, LK_BYTES_OF(update));
  } else if (change == LK_ROW_NOTE) {
    lk_note_update update = {board->name, row->note};
    lk_bridge_send(board, LK_NOTE, LK_BYTES_OF(update));
  } else {
    lk_dropout_update update = {board->name, row->dropout};
    lk_bridge_send(board, LK_DROPOUT, LK_BYTES_OF(update));
  }
}

/* Flushes the links, and sends the status on each that is not backed up, so that none can fill with stale
 * ones. Returns whether every link got it. */
static bool send_status(const lk_status_update *update) {
  bool all = true;
  pthread_mutex_lock(&bridge.lock);
  for (int leader = 0; leader < bridge.peers->size; leader++) {
    lk_wire *wire = &bridge.abroad[leader];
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
  const lk_peer_table *peers = bridge.peers;
  /* Nothing is ever written to `home`, so it becomes readable only by closing. */
  while (!lk_socket_await(bridge.home.fd, POLLIN, lk_clock_now() + tick_seconds)) {
    /* Both terms only grow, so their sum changes if either does. */
    uint64_t before = version + (uint64_t)now.finishing;
    now.finishing = atomic_load(&lk_job_own_status()->finishing);
    lk_activity_read(&lk_job_own_status()->activity, &version, &now.activity);
    unsent = unsent || version + (uint64_t)now.finishing != before;
    if (send_status(unsent ? &now : NULL)) unsent = false;
  }
  if (!job_is_over()) lk_host_leader_fail_lost_rank(peers, peers->leaders[peers->rank], &bridge.home);
  return unused;
}

static void announce_end(const lk_end_update *update) {
  double deadline = lk_clock_now() + linger_seconds;
  pthread_mutex_lock(&bridge.lock);
  for (int leader = 0; leader < lk_job_size(); leader++) {
    if (bridge.abroad[leader].fd >= 0) lk_wire_send(&bridge.abroad[leader], LK_END, LK_BYTES_OF(*update));
  }
  for (int leader = 0; leader < lk_job_size(); leader++) {
    if (bridge.abroad[leader].fd >= 0) lk_wire_drain(&bridge.abroad[leader], deadline);
  }
  pthread_mutex_unlock(&bridge.lock);
}

/* Returns whether the blamed rank has failed. It waits a moment, because that failure may come just after
 * this rank's error. */
static bool is_victim_of(int blamed) {
  if (blamed < 0 || blamed == lk_job_rank()) return false;
  const atomic_int *state = &lk_job()->ranks[blamed].state;
  double deadline = lk_clock_now() + culprit_seconds;
  while (atomic_load(state) == LK_RANK_RUNNING && lk_clock_now() < deadline) lk_clock_sleep(1e-3);
  return atomic_load(state) == LK_RANK_FAILED;
}

void lk_bridge_report_failure(const char *report) {
  static lk_end_update update = {.failed = true};
  if (!bridge.peers || atomic_exchange(&bridge.has_ended, true)) return;
  int blamed = atomic_load(&lk_job_own_status()->blames) - 1;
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
  if (getpid() != bridge.process) return; /* A forked child is not the rank. */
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
  /* A host leader must go on reading its links, and across hosts any rank's last bytes may still be on their
   * way. */
  bool is_needed = lk_job_spans_hosts() || lk_job_rank() == 0;
  for (int64_t attempt = 0; is_needed && !job_is_over(); attempt++) lk_clock_back_off(attempt, tick_seconds);
}

static lk_status dial(const lk_peer_table *peers, int leader, const lk_address *listener, double deadline) {
  bool local = lk_peer_table_is_local(peers, leader);
  lk_wire *wire = local ? &bridge.home : &bridge.abroad[leader];
  int32_t rank = peers->rank;
  LK_TRY(lk_listener_connect(listener, deadline, false, wire));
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

lk_status lk_bridge_start(const lk_peer_table *peers, const lk_address *listeners, double deadline) {
  bridge.home = LK_NO_WIRE;
  for (int leader = 0; leader < peers->size; leader++) {
    bridge.abroad[leader] = LK_NO_WIRE;
    if (!listeners[leader].length || dial(peers, leader, &listeners[leader], deadline) == LK_OK) continue;
    lk_error_prefix("cannot link to rank %d on %s", leader, peers->entries[leader].host_name);
    return LK_ERROR_COMM;
  }
  const char *interface = getenv(LK_INTERFACE_VARIABLE);
  if (interface && bridge.address.length) LK_TRY(lk_address_of_interface(interface, &bridge.address));
  bridge.peers = peers;
  bridge.process = getpid();
  if (on_exit(leave, NULL) != 0) return LK_FAIL(LK_ERROR_MEMORY, "out of memory");
  return lk_thread_start("lk-bridge", watch, NULL);
}

lk_address lk_bridge_address(void) { return bridge.address; }
