#include "rendezvous/host_leader.h"

#include "base/threads.h"
#include "rendezvous/mirror.h"

#include <errno.h>
#include <stdio.h>

enum { LISTENER_TICK_MS = 100, MOST_IN_A_TURN = 256 };
/* An update may be about a group that this rank has yet to make. It makes the group as soon as it leaves the
 * barrier that the sender has left, so the update is retried, once a millisecond. */
enum { MOST_RETRIES = 20000 };

static const double join_seconds = 10;

bool lk_host_leader_expects(const lk_peer_table *peers, int leader, int rank) {
  bool has_launcher_between = lk_job_is_launched() && peers->leaders[rank] == leader;
  return peers->leaders[leader] == leader && rank != leader && !has_launcher_between;
}

static bool welcome(lk_host_leader *leader, lk_wire *link) {
  lk_frame frame;
  int32_t rank = -1;
  link->limit = sizeof rank;
  if (!lk_wire_receive(link, lk_clock_now() + join_seconds, &frame) || frame.type != LK_ARRIVE ||
      !lk_bytes_read(frame.body, &rank, sizeof rank) || rank < 0 || rank >= LK_MAX_RANKS ||
      !leader->absent[rank])
    return false;
  if (!lk_peer_table_is_local(leader->peers, rank))
    lk_socket_probe_peer(link->fd);
  else if (!lk_socket_send_file(link->fd, leader->memory_fd))
    return false;
  link->limit = LK_MAX_UPDATE_BYTES;
  leader->links[rank] = *link;
  leader->absent[rank] = false;
  return true;
}

static bool all_have_come(const lk_host_leader *leader) {
  for (int rank = 0; rank < leader->peers->size; rank++) {
    if (leader->absent[rank]) return false;
  }
  return true;
}

static void admit_all(lk_host_leader *leader) {
  while (!all_have_come(leader) && lk_clock_now() < leader->deadline) {
    struct pollfd sockets[2 * LK_LISTENER_SOCKETS];
    int count = 0;
    for (int i = 0; i < 2; i++)
      count += leader->listeners[i] ? lk_listener_watch(leader->listeners[i], sockets + count) : 0;
    poll(sockets, (nfds_t)count, LISTENER_TICK_MS);
    for (int i = 0; i < 2; i++) {
      for (lk_wire link; leader->listeners[i] && lk_listener_accept(leader->listeners[i], &link);) {
        if (!welcome(leader, &link)) lk_wire_close(&link);
      }
    }
  }
  for (int i = 0; i < 2; i++) lk_listener_close(leader->listeners[i]);
  atomic_store(&leader->listeners_closed, true);
}

void lk_host_leader_fail_lost_rank(const lk_peer_table *peers, int rank, const lk_wire *link) {
  const lk_peer *entry = &peers->entries[rank];
  lk_cause cause = {rank, .blames = -1};
  const char *format = "process %d on %s %s";
  if (link->error == 0 || link->error == EPIPE) {
    lk_text text = lk_text_over(cause.text, sizeof cause.text);
    lk_text_add(&text, format, entry->process, entry->host_name,
                "died without a word: it crashed, or it or its launcher was killed");
    lk_trail_describe(&lk_job()->ranks[rank].trail, &text);
  } else if (link->error == EBADMSG || link->error == EMSGSIZE) {
    snprintf(cause.text, sizeof cause.text, format, entry->process, entry->host_name,
             "sent a damaged message");
  } else {
    snprintf(cause.text, sizeof cause.text, "lost the link to its host, %s: %s", entry->host_name,
             lk_wire_problem(link));
  }
  lk_job_fail(rank, &cause);
}

/* Mirrors the updates that have arrived on a rank's link, and returns whether it left one for later. */
static bool follow(lk_host_leader *leader, int rank) {
  lk_wire *link = &leader->links[rank];
  lk_receipt receipt = LK_MIRRORED;
  lk_frame frame;
  for (int taken = 0; receipt == LK_MIRRORED && lk_wire_peek(link, &frame); taken++) {
    if (taken == MOST_IN_A_TURN) return true;
    receipt = lk_peer_table_is_local(leader->peers, rank) ? LK_DAMAGED : lk_mirror(rank, &frame);
    if (receipt == LK_TOO_EARLY && ++leader->retries[rank] < MOST_RETRIES) return true;
    leader->retries[rank] = 0;
    lk_wire_drop(link, &frame);
  }
  if (receipt == LK_DAMAGED || receipt == LK_TOO_EARLY) link->error = EBADMSG;
  if (receipt != LK_LAST && !link->error) return false;
  if (receipt != LK_LAST && atomic_load(&lk_job()->ranks[rank].state) == LK_RANK_RUNNING)
    lk_host_leader_fail_lost_rank(leader->peers, rank, link);
  lk_wire_close(link);
  return false;
}

static void *run(void *data) {
  lk_host_leader *leader = data;
  admit_all(leader);
  if (!all_have_come(leader)) return NULL;
  int size = leader->peers->size;
  struct pollfd sockets[LK_MAX_RANKS];
  for (int rank = 0; rank < size; rank++) sockets[rank] = (struct pollfd){.revents = POLLIN};
  for (;;) {
    bool behind[LK_MAX_RANKS], any_behind = false;
    for (int rank = 0; rank < size; rank++) {
      behind[rank] = sockets[rank].revents && leader->links[rank].fd >= 0 && follow(leader, rank);
      any_behind = any_behind || behind[rank];
      sockets[rank] = (struct pollfd){behind[rank] ? -1 : leader->links[rank].fd, POLLIN};
    }
    poll(sockets, (nfds_t)size, any_behind ? 1 : -1);
    for (int rank = 0; rank < size; rank++) {
      if (behind[rank]) sockets[rank].revents = POLLIN;
    }
  }
}

lk_status lk_host_leader_start(lk_host_leader *leader, const lk_peer_table *peers, double deadline) {
  leader->peers = peers;
  leader->deadline = deadline;
  for (int rank = 0; rank < peers->size; rank++) {
    leader->links[rank] = LK_NO_WIRE;
    leader->absent[rank] = lk_host_leader_expects(peers, peers->rank, rank);
  }
  return lk_thread_start("lk-leader", run, leader);
}

lk_status lk_host_leader_await_links(const lk_host_leader *leader) {
  while (!atomic_load(&leader->listeners_closed)) lk_clock_sleep(200e-6);
  if (all_have_come(leader)) return LK_OK;
  char list[1024];
  lk_text text = lk_text_over(list, sizeof list);
  lk_text_add_ranks(&text, leader->absent, leader->peers->size);
  return LK_FAIL(LK_ERROR_COMM, "%s came to the store, but then died or could not reach rank %d", list,
                 leader->peers->rank);
}
