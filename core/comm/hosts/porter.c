#include "comm/hosts/porter.h"

#include "base/threads.h"
#include "comm/hosts/mirror.h"

#include <errno.h>
#include <stdio.h>

enum { DOOR_TICK_MS = 100, MOST_IN_A_TURN = 256 };
/* This rank makes a group as soon as it leaves the barrier that the sender has left. A retry takes 1 ms. */
enum { MOST_RETRIES = 20000 };

static const double join_seconds = 10;

bool lk_porter_expects(const lk_roster *roster, int porter, int rank) {
  bool has_launcher_between = lk_job_is_launched() && roster->porters[rank] == porter;
  return roster->porters[porter] == porter && rank != porter && !has_launcher_between;
}

static bool welcome(lk_porter *porter, lk_wire *link) {
  lk_frame frame;
  int32_t rank = -1;
  link->limit = sizeof rank;
  if (!lk_wire_receive(link, lk_clock_now() + join_seconds, &frame) || frame.type != LK_ARRIVE ||
      !lk_bytes_read(frame.body, &rank, sizeof rank) || rank < 0 || rank >= LK_MAX_RANKS ||
      !porter->absent[rank])
    return false;
  if (!lk_roster_is_local(porter->roster, rank))
    lk_socket_probe_peer(link->fd);
  else if (!lk_socket_send_file(link->fd, porter->memory_fd))
    return false;
  link->limit = LK_MAX_UPDATE_BYTES;
  porter->links[rank] = *link;
  porter->absent[rank] = false;
  return true;
}

static bool all_have_come(const lk_porter *porter) {
  for (int rank = 0; rank < porter->roster->size; rank++) {
    if (porter->absent[rank]) return false;
  }
  return true;
}

static void admit_all(lk_porter *porter) {
  while (!all_have_come(porter) && lk_clock_now() < porter->deadline) {
    struct pollfd sockets[2 * LK_DOOR_SOCKETS];
    int count = 0;
    for (int i = 0; i < 2; i++)
      count += porter->doors[i] ? lk_door_watch(porter->doors[i], sockets + count) : 0;
    poll(sockets, (nfds_t)count, DOOR_TICK_MS);
    for (int i = 0; i < 2; i++) {
      for (lk_wire link; porter->doors[i] && lk_door_admit(porter->doors[i], &link);) {
        if (!welcome(porter, &link)) lk_wire_close(&link);
      }
    }
  }
  for (int i = 0; i < 2; i++) lk_door_close(porter->doors[i]);
  atomic_store(&porter->doors_closed, true);
}

void lk_porter_mourn(const lk_roster *roster, int rank, const lk_wire *link) {
  const lk_card *card = &roster->cards[rank];
  lk_cause cause = {rank, .blames = -1};
  const char *format = "process %d on %s %s";
  if (link->error == 0 || link->error == EPIPE) {
    lk_text text = lk_text_over(cause.text, sizeof cause.text);
    lk_text_add(&text, format, card->process, card->host_name,
                "died without a word: it crashed, or it or its launcher was killed");
    lk_trail_describe(&lk_job()->ranks[rank].trail, &text);
  } else if (link->error == EBADMSG || link->error == EMSGSIZE) {
    snprintf(cause.text, sizeof cause.text, format, card->process, card->host_name, "sent a damaged message");
  } else {
    snprintf(cause.text, sizeof cause.text, "lost the link to its host, %s: %s", card->host_name,
             lk_wire_problem(link));
  }
  lk_job_fail(rank, &cause);
}

/* Returns whether it left a frame for later. */
static bool follow(lk_porter *porter, int rank) {
  lk_wire *link = &porter->links[rank];
  lk_receipt receipt = LK_MIRRORED;
  lk_frame frame;
  for (int taken = 0; receipt == LK_MIRRORED && lk_wire_peek(link, &frame); taken++) {
    if (taken == MOST_IN_A_TURN) return true;
    receipt = lk_roster_is_local(porter->roster, rank) ? LK_DAMAGED : lk_mirror(rank, &frame);
    if (receipt == LK_TOO_EARLY && ++porter->retries[rank] < MOST_RETRIES) return true;
    porter->retries[rank] = 0;
    lk_wire_drop(link, &frame);
  }
  if (receipt == LK_DAMAGED || receipt == LK_TOO_EARLY) link->error = EBADMSG;
  if (receipt != LK_LAST && !link->error) return false;
  if (receipt != LK_LAST && atomic_load(&lk_job()->ranks[rank].state) == LK_RANK_RUNNING)
    lk_porter_mourn(porter->roster, rank, link);
  lk_wire_close(link);
  return false;
}

static void *run(void *data) {
  lk_porter *porter = data;
  admit_all(porter);
  if (!all_have_come(porter)) return NULL;
  int size = porter->roster->size;
  struct pollfd sockets[LK_MAX_RANKS];
  for (int rank = 0; rank < size; rank++) sockets[rank] = (struct pollfd){.revents = POLLIN};
  for (;;) {
    bool behind[LK_MAX_RANKS], any_behind = false;
    for (int rank = 0; rank < size; rank++) {
      behind[rank] = sockets[rank].revents && porter->links[rank].fd >= 0 && follow(porter, rank);
      any_behind = any_behind || behind[rank];
      sockets[rank] = (struct pollfd){behind[rank] ? -1 : porter->links[rank].fd, POLLIN};
    }
    poll(sockets, (nfds_t)size, any_behind ? 1 : -1);
    for (int rank = 0; rank < size; rank++) {
      if (behind[rank]) sockets[rank].revents = POLLIN;
    }
  }
}

lk_status lk_porter_start(lk_porter *porter, const lk_roster *roster, double deadline) {
  porter->roster = roster;
  porter->deadline = deadline;
  for (int rank = 0; rank < roster->size; rank++) {
    porter->links[rank] = LK_NO_WIRE;
    porter->absent[rank] = lk_porter_expects(roster, roster->rank, rank);
  }
  return lk_thread_start("lk-porter", run, porter);
}

lk_status lk_porter_await_links(const lk_porter *porter) {
  while (!atomic_load(&porter->doors_closed)) lk_clock_sleep(200e-6);
  if (all_have_come(porter)) return LK_OK;
  char list[1024];
  lk_text text = lk_text_over(list, sizeof list);
  lk_text_add_ranks(&text, porter->absent, porter->roster->size);
  return LK_FAIL(LK_ERROR_COMM, "%s came to the store, but then died or could not reach rank %d", list,
                 porter->roster->rank);
}
