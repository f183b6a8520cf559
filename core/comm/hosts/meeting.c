#include "comm/hosts/meeting.h"

#include "base/heap.h"
#include "base/threads.h"
#include "comm/hosts/bridge.h"
#include "comm/hosts/placement.h"
#include "comm/hosts/porter.h"
#include "comm/job.h"
#include "device/plugin.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { FILES_FOR_EACH_RANK = 32 }; /* Gloo has a socket for every peer in every lane */

/* Once all have come to the store, only a rank that has died since can take this long. */
static const double linking_seconds = 25;

/* Where a porter listens, as the store has it. */
typedef struct door_record {
  char local_name[64];
  char host[108];
  int32_t port;
} door_record;

static lk_roster roster;
/* It stays open, so that a latecomer is told what is wrong, and modules that load later are compared. */
static lk_store *own_store;
static bool has_met;
static char *failure;

static lk_status open_network_door(const lk_store *store, lk_porter *porter, door_record *record) {
  const char *interface = getenv(LK_INTERFACE_VARIABLE);
  lk_address own = store->route;
  if (interface || !own.length) LK_TRY(lk_address_of_interface(interface, &own));
  lk_address_set_port(&own, 0);
  /* The store's host may know itself only as loopback. Then the others come by the store's address. */
  bool unknown = !interface && !store->is_private && lk_address_is_loopback(&own);
  lk_address bound = unknown ? lk_address_widened(&own) : own;
  LK_TRY(lk_door_open(&bound, &porter->doors[1]));
  if (!unknown) memcpy(record->host, lk_address_describe(&own).host, sizeof record->host);
  record->port = lk_address_port(&bound);
  return LK_OK;
}

static lk_status become_porter(lk_store *store, double deadline, lk_porter *porter) {
  door_record record = {0};
  if (!lk_job_is_launched()) {
    LK_TRY(lk_job_create_own(roster.size, &porter->memory_fd));
    LK_TRY(lk_job_adopt(porter->memory_fd));
    snprintf(record.local_name, sizeof record.local_name, "lockstep-porter-%d-%.9f", getpid(),
             lk_clock_now());
    lk_address address = lk_address_local(record.local_name);
    LK_TRY(lk_door_open(&address, &porter->doors[0]));
  }
  if (lk_job_spans_hosts()) LK_TRY(open_network_door(store, porter, &record));
  LK_TRY(lk_porter_start(porter, &roster, deadline));
  return lk_record_publish(store, "door", roster.rank, LK_BYTES_OF(record));
}

static lk_status find_door(lk_store *store, int porter, double deadline, lk_address *address) {
  door_record record;
  LK_TRY(lk_record_await(store, "door", porter, deadline, &record, sizeof record));
  if (lk_roster_is_local(&roster, porter)) {
    *address = lk_address_local(lk_make_printable(record.local_name, sizeof record.local_name));
    return LK_OK;
  }
  lk_make_printable(record.host, sizeof record.host);
  return lk_address_resolve(record.host[0] ? record.host : lk_address_describe(&store->place).host,
                            record.port, address);
}

static pthread_mutex_t changing = PTHREAD_MUTEX_INITIALIZER;

void lk_meeting_hold_off(void) { pthread_mutex_lock(&changing); }

void lk_meeting_allow(void) { pthread_mutex_unlock(&changing); }

static lk_status take_place(lk_store *store, int local_rank) {
  static lk_porter porter;
  double deadline = lk_clock_now() + linking_seconds;
  bool is_porter = roster.porters[roster.rank] == roster.rank;
  bool local[LK_MAX_RANKS];
  for (int rank = 0; rank < roster.size; rank++) local[rank] = lk_roster_is_local(&roster, rank);
  if (!lk_job_is_launched()) LK_TRY(lk_job_settle(roster.rank, roster.size, local, local_rank));
  if (lk_job_spans_hosts()) LK_TRY(lk_plugin_load_gloo());
  if (is_porter) LK_TRY(become_porter(store, deadline, &porter));
  /* Rank 0 may close the store as soon as all have knocked, so every address is read first. */
  LK_AUTO_FREE lk_address *doors = NULL;
  LK_TRY(LK_NEW(doors, roster.size));
  for (int rank = 0; rank < roster.size; rank++) {
    if (lk_porter_expects(&roster, rank, roster.rank)) LK_TRY(find_door(store, rank, deadline, &doors[rank]));
  }
  LK_TRY(lk_bridge_start(&roster, doors, deadline));
  return is_porter ? lk_porter_await_links(&porter) : LK_OK;
}

static lk_status link_up(lk_store *store, int local_rank) {
  pthread_mutex_lock(&changing);
  lk_status status = take_place(store, local_rank);
  pthread_mutex_unlock(&changing);
  return status;
}

static lk_status settle_alone(int local_rank) {
  pthread_mutex_lock(&changing);
  lk_status status = lk_job_settle(0, 1, (bool[]){true}, local_rank);
  pthread_mutex_unlock(&changing);
  return status;
}

static lk_status meet_in(lk_store *store, const lk_placement *placement) {
  double deadline = lk_clock_now() + lk_job_timeout();
  roster.rank = placement->rank;
  roster.size = placement->size;
  lk_allow_open_files(FILES_FOR_EACH_RANK * roster.size);
  bool is_own = !store;
  if (is_own) {
    LK_TRY(lk_placement_open_store(placement, lk_job_timeout(), &store));
    own_store = store;
  }
  /* Modules come first, so that a rank whose copy differs objects while the others still wait for it. */
  lk_status status = is_own ? lk_sources_share(store, roster.rank) : LK_OK;
  if (status == LK_OK) status = lk_roster_gather(store, deadline, &roster);
  /* Whoever starts two files by hand on one host, with a store of their own, means them to differ. */
  if (status == LK_OK) status = lk_roster_compare_scripts(&roster, is_own);
  if (status == LK_OK) status = link_up(store, placement->local_rank);
  if (status != LK_OK) lk_record_objection(store, roster.rank);
  if (is_own && status != LK_OK) {
    lk_sources_forget_store();
    lk_store_close(own_store);
    own_store = NULL;
  }
  return status;
}

static lk_placement placement_by_own_launcher(void) {
  const lk_host_settings *hosts = &lk_job()->settings.hosts;
  lk_placement placement = {"lockstep run", lk_job_rank(), lk_job_size(), lk_job_local_rank(),
                            .port = hosts->master_port};
  memcpy(placement.host, hosts->master_address, sizeof placement.host);
  return placement;
}

/* With a store, a script may arrange the ranks freely. Without one it can only fill in for a launcher. */
static lk_status place(const lk_store *store, int rank, int size, lk_placement *placement) {
  LK_TRY(lk_placement_read(placement));
  if (!placement->launcher && size < 0) {
    const char *claimed = getenv("WORLD_SIZE");
    LK_REQUIRE(!claimed || strtol(claimed, NULL, 10) <= 1, "WORLD_SIZE is %s, but RANK is not set", claimed);
    LK_REQUIRE(!store, "no launcher started this process, so a store needs rank and world_size");
  }
  if (!store && (placement->launcher || !placement->host[0])) return LK_OK;
  LK_REQUIRE(placement->launcher || rank >= 0 || size <= 1,
             "no launcher started this process, so it needs a rank");
  if ((rank >= 0 && rank != placement->rank) || (size >= 0 && size != placement->size))
    placement->local_rank = -1;
  if (rank >= 0) placement->rank = rank;
  if (size >= 0) placement->size = size;
  LK_REQUIRE(placement->size <= LK_MAX_RANKS, "world_size may be %d at most, got %d", LK_MAX_RANKS, size);
  LK_REQUIRE(placement->rank < placement->size, "rank %d is outside a world size of %d (ranks count from 0)",
             placement->rank, placement->size);
  return LK_OK;
}

lk_status lk_job_meet(lk_store *store, int rank, int size) {
  if (store) store->disposable = true;
  if (has_met) return failure ? LK_FAIL(LK_ERROR_COMM, "%s", failure) : LK_OK;
  lk_placement placement = placement_by_own_launcher();
  if (!lk_job_is_launched()) LK_TRY(place(store, rank, size, &placement));
  has_met = true;
  if (lk_job_is_launched() && !lk_job_spans_hosts()) return LK_OK;
  if (placement.size == 1) return settle_alone(placement.local_rank);
  lk_status status = meet_in(lk_job_is_launched() ? NULL : store, &placement);
  if (status != LK_OK) failure = strdup(lk_error_message());
  return status;
}
