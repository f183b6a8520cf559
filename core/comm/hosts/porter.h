/* The porter's thread: it admits the links of the other ranks, and then follows them. */
#pragma once

#include "comm/hosts/roster.h"
#include "net/door.h"

#include <stdatomic.h>

typedef struct lk_porter {
  lk_door *doors[2]; /* for this host and for the others; either may be NULL. They close once all have come */
  int memory_fd;     /* for the ranks of this host */

  const lk_roster *roster;
  double deadline;
  atomic_bool doors_closed;
  bool absent[LK_MAX_RANKS];
  lk_wire links[LK_MAX_RANKS];
  int retries[LK_MAX_RANKS]; /* of a link's oldest frame */
} lk_porter;

/* Whether the first is a porter to which the second keeps a link. */
bool lk_porter_expects(const lk_roster *roster, int porter, int rank);
/* The porter must last as long as the process. */
lk_status lk_porter_start(lk_porter *porter, const lk_roster *roster, double deadline);
lk_status lk_porter_await_links(const lk_porter *porter);
/* Fails a rank whose link has gone without a word. */
void lk_porter_mourn(const lk_roster *roster, int rank, const lk_wire *link);
