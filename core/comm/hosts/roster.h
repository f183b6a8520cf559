/* Who is in a job, and on which host. The ranks learn it by leaving cards in a store. */
#pragma once

#include "comm/collective.h"
#include "comm/hosts/sources.h"

typedef struct lk_card {
  uint64_t build;  /* a digest of the layout of what ranks exchange */
  uint64_t host;   /* equal where ranks can share memory */
  int32_t size;    /* of the world, as this rank believes */
  int32_t process; /* with the host's name, for messages */
  char host_name[72];
  lk_source script;
} lk_card;

typedef struct lk_roster {
  int rank, size;
  lk_card cards[LK_MAX_RANKS];
  int porters[LK_MAX_RANKS]; /* of each rank: the lowest rank of its host */
} lk_roster;

/* Fills in all but `rank` and `size`, once every rank has come. */
lk_status lk_roster_gather(lk_store *store, double deadline, lk_roster *roster);
/* Every rank comes to the same answer. */
lk_status lk_roster_compare_scripts(const lk_roster *roster, bool within_hosts_too);
bool lk_roster_is_local(const lk_roster *roster, int rank);

/* A rank's record of a kind, such as "door", which has a fixed size. Waiting ends if any rank objects. */
lk_status lk_record_publish(lk_store *store, const char *kind, int rank, lk_bytes record);
lk_status lk_record_await(lk_store *store, const char *kind, int rank, double deadline, void *record,
                          size_t size);
/* Makes the thread's message the failure of all who still wait. */
void lk_record_objection(lk_store *store, int rank);
