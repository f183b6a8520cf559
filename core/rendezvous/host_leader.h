/* A host leader's thread accepts the links of the other ranks. It then mirrors their updates, and notices
 * when one of them dies. */
#pragma once

#include "net/listener.h"
#include "rendezvous/peer_table.h"

#include <stdatomic.h>

typedef struct lk_host_leader {
  /* The first is for this host and the second for the others. Either may be NULL. They close once every rank
   * has connected. */
  lk_listener *listeners[2];
  int memory_fd; /* The ranks of this host get this descriptor of the job memory. */

  const lk_peer_table *peers;
  double deadline;
  atomic_bool listeners_closed;
  bool absent[LK_MAX_RANKS];
  lk_wire links[LK_MAX_RANKS];
  int retries[LK_MAX_RANKS]; /* These count the retries of each link's oldest update. */
} lk_host_leader;

/* Returns whether `leader` is a host leader to which `rank` keeps a link. */
bool lk_host_leader_expects(const lk_peer_table *peers, int leader, int rank);
/* Starts the thread. `leader` must last as long as the process. */
lk_status lk_host_leader_start(lk_host_leader *leader, const lk_peer_table *peers, double deadline);
lk_status lk_host_leader_await_links(const lk_host_leader *leader);
/* Marks a rank as failed because its link has closed or broken without a last update. */
void lk_host_leader_fail_lost_rank(const lk_peer_table *peers, int rank, const lk_wire *link);
