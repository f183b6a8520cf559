#include "comm/hosts/roster.h"

#include "base/hash.h"
#include "base/threads.h"
#include "comm/board.h"
#include "comm/job.h"
#include "net/door.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const double glance_seconds = 0.05, notice_seconds = 30;

typedef struct key {
  char text[48];
} key;

static lk_bytes bytes_of(const char *text) { return (lk_bytes){text, strlen(text)}; }

static lk_bytes key_of(const char *kind, int rank, key *buffer) {
  snprintf(buffer->text, sizeof buffer->text, "lockstep/%s/%d", kind, rank);
  return bytes_of(buffer->text);
}

static const char objection_key[] = "lockstep/objection";

void lk_record_objection(lk_store *store, int rank) {
  char own[LK_ERROR_CAPACITY], objection[LK_ERROR_CAPACITY + 32];
  snprintf(own, sizeof own, "%s", lk_error_message());
  snprintf(objection, sizeof objection, "rank %d could not join: %s", rank, own);
  lk_store_request request = {LK_STORE_COMPARE_SET, bytes_of(objection_key), bytes_of(objection)};
  lk_store_ask(store, &request, &(lk_bytes){0});
  lk_error_set("%s", own);
}

lk_status lk_record_publish(lk_store *store, const char *kind, int rank, lk_bytes record) {
  key name;
  lk_store_request request = {LK_STORE_SET, key_of(kind, rank, &name), record};
  return lk_store_ask(store, &request, &(lk_bytes){0});
}

/* The value is absent at the deadline. */
static lk_status await(lk_store *store, const char *kind, int rank, double deadline, lk_bytes *value) {
  for (;;) {
    double glance = LK_MIN(deadline, lk_clock_now() + glance_seconds);
    LK_TRY(lk_store_await(store, key_of(kind, rank, &(key){0}), glance, value));
    if (value->data) return LK_OK;
    LK_TRY(lk_store_await(store, bytes_of(objection_key), 0, value));
    if (value->data) {
      char objection[LK_ERROR_CAPACITY] = {0};
      memcpy(objection, value->data, LK_MIN(value->length, sizeof objection - 1));
      return LK_FAIL(LK_ERROR_COMM, "%s", lk_make_printable(objection, sizeof objection));
    }
    if (lk_clock_now() >= deadline) return LK_OK;
  }
}

lk_status lk_record_await(lk_store *store, const char *kind, int rank, double deadline, void *record,
                          size_t size) {
  lk_bytes value;
  LK_TRY(await(store, kind, rank, deadline, &value));
  if (value.data && lk_bytes_read(value, record, size)) return LK_OK;
  return LK_FAIL(LK_ERROR_COMM, "rank %d came to %s, but left no %s there", rank, store->name, kind);
}

/* Ranks share memory by way of a Unix socket, which is only within reach of one kernel, one network namespace
 * and one user. The ranks of `lockstep run` already share their launcher's. */
static uint64_t host_digest(const char *host_name) {
  char boot[64] = {0};
  int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
  if (fd < 0 || read(fd, boot, sizeof boot) <= 0) memcpy(boot, host_name, sizeof boot);
  if (fd >= 0) close(fd);
  struct stat network = {0}, memory = {0};
  stat("/proc/self/ns/net", &network);
  if (lk_job_is_launched()) fstat(LK_JOB_MEMORY_FD, &memory);
  char identity[160];
  int length =
      snprintf(identity, sizeof identity, "%.64s %llu %llu %u", boot, (unsigned long long)network.st_ino,
               (unsigned long long)memory.st_ino, (unsigned)geteuid());
  return lk_hash_add(LK_HASH_START, identity, (size_t)length);
}

static lk_card own_card(int size) {
  lk_card card = {LK_JOB_MAGIC ^ (sizeof(lk_job_head) << 8) ^ (sizeof(lk_board_row) << 32), .size = size,
                  .process = getpid(), .script = *lk_sources_script()};
  gethostname(card.host_name, sizeof card.host_name - 1);
  card.host = host_digest(card.host_name);
  return card;
}

static lk_status read_card(lk_bytes value, const lk_card *own, lk_card *card) {
  LK_REQUIRE(lk_bytes_read(value, card, sizeof *card) && card->build == own->build,
             "another rank runs a different version of Lockstep");
  lk_make_printable(card->host_name, sizeof card->host_name);
  LK_REQUIRE(card->size == own->size,
             "wrong world size: process %d on %s has world_size %d, but process %d on %s has world_size %d",
             own->process, own->host_name, own->size, card->process, card->host_name, card->size);
  return LK_OK;
}

/* Gives the card of whoever was first. */
static lk_status claim(lk_store *store, lk_bytes name, const lk_card *own, lk_card *first) {
  lk_bytes value;
  LK_TRY(lk_store_ask(store, &(lk_store_request){LK_STORE_COMPARE_SET, name, LK_BYTES_OF(*own)}, &value));
  return read_card(value, own, first);
}

static lk_status sign_in(lk_store *store, int rank, const lk_card *own) {
  lk_card first;
  LK_TRY(claim(store, bytes_of(LK_STORE_JOB_KEY), own, &first));
  LK_TRY(claim(store, key_of("card", rank, &(key){0}), own, &first));
  LK_REQUIRE(memcmp(&first, own, sizeof first) == 0,
             "duplicate rank: in %s, process %d on %s is already rank %d, which process %d on %s claims too",
             store->name, first.process, first.host_name, rank, own->process, own->host_name);
  return LK_OK;
}

/* Leaves them as the thread's message. */
static lk_status name_absentees(lk_store *store, int size) {
  bool absent[LK_MAX_RANKS];
  for (int rank = 0; rank < size; rank++) {
    lk_bytes value;
    LK_TRY(lk_store_await(store, key_of("card", rank, &(key){0}), 0, &value));
    absent[rank] = !value.data;
  }
  char list[1024];
  lk_text text = lk_text_over(list, sizeof list);
  lk_text_add_ranks(&text, absent, size);
  lk_error_set("%s of world size %d did not come to %s", list, size, store->name);
  return LK_OK;
}

static lk_status await_card(lk_store *store, const lk_roster *roster, int rank, double deadline,
                            double *notice_time, lk_bytes *card) {
  for (;;) {
    LK_TRY(await(store, "card", rank, LK_MIN(deadline, *notice_time), card));
    if (card->data) return LK_OK;
    LK_TRY(name_absentees(store, roster->size));
    const char *hint =
        lk_door_refusals()
            ? ". Somebody came with another secret: every host needs the same " LK_TOKEN_VARIABLE
              ", or the same ~/.lockstep/token"
            : "";
    if (lk_clock_now() >= deadline)
      return LK_FAIL(LK_ERROR_COMM, "timeout: %s within %g s%s", lk_error_message(), lk_job_timeout(), hint);
    fprintf(stderr, "lockstep: rank %d is still waiting: so far, %s%s\n", roster->rank, lk_error_message(),
            hint);
    *notice_time = deadline;
  }
}

lk_status lk_roster_gather(lk_store *store, double deadline, lk_roster *roster) {
  lk_card own = own_card(roster->size);
  LK_TRY(sign_in(store, roster->rank, &own));
  double notice_time = lk_clock_now() + notice_seconds;
  for (int rank = 0; rank < roster->size; rank++) {
    lk_bytes card;
    LK_TRY(await_card(store, roster, rank, deadline, &notice_time, &card));
    LK_TRY(read_card(card, &own, &roster->cards[rank]));
    int *porter = &roster->porters[rank];
    for (*porter = 0; roster->cards[*porter].host != roster->cards[rank].host;) ++*porter;
  }
  return LK_OK;
}

static lk_source_holder holder_of(const lk_roster *roster, int rank) {
  lk_source_holder holder = {.rank = rank, .source = roster->cards[rank].script};
  memcpy(holder.host_name, roster->cards[rank].host_name, sizeof roster->cards[rank].host_name);
  return holder;
}

lk_status lk_roster_compare_scripts(const lk_roster *roster, bool within_hosts_too) {
  for (int rank = 1; rank < roster->size; rank++) {
    for (int other = 0; other < rank; other++) {
      uint64_t own = roster->cards[rank].script.digest, theirs = roster->cards[other].script.digest;
      if (own && theirs && own != theirs &&
          (within_hosts_too || roster->porters[rank] != roster->porters[other]))
        return lk_sources_differ("the script", holder_of(roster, other), holder_of(roster, rank));
    }
  }
  return LK_OK;
}

bool lk_roster_is_local(const lk_roster *roster, int rank) {
  return roster->porters[rank] == roster->porters[roster->rank];
}
