#include "rendezvous/rendezvous.h"

#include "base/heap.h"
#include "base/threads.h"
#include "device/plugin.h"
#include "job/job.h"
#include "job/placement.h"
#include "rendezvous/bridge.h"
#include "rendezvous/host_leader.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { FILES_FOR_EACH_RANK = 32 }; /* Gloo has a socket for every peer in every channel. */

/* Once every rank has an entry in the store, only one that has died since can take this long to connect. */
static const double linking_seconds = 25;

/* A leader puts this record in the store, to say where it listens. */
typedef struct listener_record {
  char local_name[64];
  char host[108];
  int32_t port;
} listener_record;

static lk_peer_table peers;
/* This store stays open, so that a late process is told what is wrong, and modules that load later are
 * compared. */
static lk_store *own_store;
static bool is_done;
static char *failure;

static lk_status open_network_listener(const lk_store *store, lk_host_leader *leader,
                                       listener_record *record) {
  const char *interface = getenv(LK_INTERFACE_VARIABLE);
  lk_address own = store->route;
  if (interface || !own.length) LK_TRY(lk_address_of_interface(interface, &own));
  lk_address_set_port(&own, 0);
  /* The store's host may know itself only as loopback. The others then reach it at the store's address. */
  bool unknown = !interface && !store->is_private && lk_address_is_loopback(&own);
  lk_address bound = unknown ? lk_address_widened(&own) : own;
  LK_TRY(lk_listener_open(&bound, &leader->listeners[1]));
  if (!unknown) memcpy(record->host, lk_address_describe(&own).host, sizeof record->host);
  record->port = lk_address_port(&bound);
  return LK_OK;
}

static lk_status become_host_leader(lk_store *store, double deadline, lk_host_leader *leader) {
  listener_record record = {0};
  if (!lk_job_is_launched()) {
    LK_TRY(lk_job_create_own(peers.size, &leader->memory_fd));
    LK_TRY(lk_job_adopt(leader->memory_fd));
    snprintf(record.local_name, sizeof record.local_name, "lockstep-leader-%d-%.9f", getpid(),
             lk_clock_now());
    lk_address address = lk_address_local(record.local_name);
    LK_TRY(lk_listener_open(&address, &leader->listeners[0]));
  }
  if (lk_job_spans_hosts()) LK_TRY(open_network_listener(store, leader, &record));
  LK_TRY(lk_host_leader_start(leader, &peers, deadline));
  return lk_record_publish(store, "listener", peers.rank, LK_BYTES_OF(record));
}

static lk_status find_listener(lk_store *store, int leader, double deadline, lk_address *address) {
  listener_record record;
  LK_TRY(lk_record_await(store, "listener", leader, deadline, &record, sizeof record));
  if (lk_peer_table_is_local(&peers, leader)) {
    *address = lk_address_local(lk_make_printable(record.local_name, sizeof record.local_name));
    return LK_OK;
  }
  lk_make_printable(record.host, sizeof record.host);
  return lk_address_resolve(record.host[0] ? record.host : lk_address_describe(&store->place).host,
                            record.port, address);
}

static pthread_mutex_t changing = PTHREAD_MUTEX_INITIALIZER;

void lk_rendezvous_lock(void) { pthread_mutex_lock(&changing); }

void lk_rendezvous_unlock(void) { pthread_mutex_unlock(&changing); }

static lk_status take_place(lk_store *store, int local_rank) {
  static lk_host_leader leader;
  double deadline = lk_clock_now() + linking_seconds;
  bool is_leader = peers.leaders[peers.rank] == peers.rank;
  bool local[LK_MAX_RANKS];
  for (int rank = 0; rank < peers.size; rank++) local[rank] = lk_peer_table_is_local(&peers, rank);
  if (!lk_job_is_launched()) LK_TRY(lk_job_assign_rank(peers.rank, peers.size, local, local_rank));
  if (lk_job_spans_hosts()) LK_TRY(lk_plugin_load_gloo());
  if (is_leader) LK_TRY(become_host_leader(store, deadline, &leader));
  /* Rank 0 may close the store as soon as every rank has connected to it, so all addresses are read first. */
  LK_AUTO_FREE lk_address *listeners = NULL;
  LK_TRY(LK_NEW(listeners, peers.size));
  for (int rank = 0; rank < peers.size; rank++) {
    if (lk_host_leader_expects(&peers, rank, peers.rank))
      LK_TRY(find_listener(store, rank, deadline, &listeners[rank]));
  }
  LK_TRY(lk_bridge_start(&peers, listeners, deadline));
  return is_leader ? lk_host_leader_await_links(&leader) : LK_OK;
}

static lk_status link_up(lk_store *store, int local_rank) {
  pthread_mutex_lock(&changing);
  lk_status status = take_place(store, local_rank);
  pthread_mutex_unlock(&changing);
  return status;
}

static lk_status run_alone(int local_rank) {
  pthread_mutex_lock(&changing);
  lk_status status = lk_job_assign_rank(0, 1, (bool[]){true}, local_rank);
  pthread_mutex_unlock(&changing);
  return status;
}

static lk_status rendezvous_in(lk_store *store, const lk_placement *placement) {
  double deadline = lk_clock_now() + lk_job_timeout();
  peers.rank = placement->rank;
  peers.size = placement->size;
  lk_allow_open_files(FILES_FOR_EACH_RANK * peers.size);
  bool is_own = !store;
  if (is_own) {
    LK_TRY(lk_placement_open_store(placement, lk_job_timeout(), &store));
    own_store = store;
  }
  /* Modules come first, so that a rank whose copy differs objects while the others still wait for it. */
  lk_status status = is_own ? lk_sources_share(store, peers.rank) : LK_OK;
  if (status == LK_OK) status = lk_peer_table_gather(store, deadline, &peers);
  /* Whoever starts two files by hand on one host, with a store of their own, means them to differ. */
  if (status == LK_OK) status = lk_peer_table_compare_scripts(&peers, is_own);
  if (status == LK_OK) status = link_up(store, placement->local_rank);
  if (status != LK_OK) lk_record_objection(store, peers.rank);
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

/* Chooses this process's rank and world size. With a store, a script may arrange the ranks freely. Without
 * one, its numbers count only if no launcher gave any. */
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

lk_status lk_rendezvous(lk_store *store, int rank, int size) {
  if (store) store->disposable = true;
  if (is_done) return failure ? LK_FAIL(LK_ERROR_COMM, "%s", failure) : LK_OK;
  lk_placement placement = placement_by_own_launcher();
  if (!lk_job_is_launched()) LK_TRY(place(store, rank, size, &placement));
  is_done = true;
  if (lk_job_is_launched() && !lk_job_spans_hosts()) return LK_OK;
  if (placement.size == 1) return run_alone(placement.local_rank);
  lk_status status = rendezvous_in(lk_job_is_launched() ? NULL : store, &placement);
  if (status != LK_OK && !(failure = strdup(lk_error_message()))) failure = "out of memory";
  return status;
}
