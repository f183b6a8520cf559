/* CPU tensors between hosts. Gloo blocks, so each link has a worker that takes its parcels in order. Only
 * calls that all members agree on reach Gloo, except for a send, which waits there until its recv does. */
#include "backends/gloo/parcel.h"
#include "backends/gloo/proof.h"
#include "base/heap.h"
#include "base/threads.h"
#include "comm/group.h"
#include "comm/hosts/bridge.h"
#include "device/plugin.h"
#include "net/secret.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

/* A send returns before its receiver has come while no more than this waits, as on shared memory. */
enum { BACKLOG_BYTES = 512 << 10 };

/* When a peer dies, Gloo notices first, but the job's own links can say which rank it was and why. */
static const double diagnosis_seconds = 1, longest_pause_seconds = 0.01;

/* It lasts as long as the process, since its worker may never return from Gloo. */
typedef struct connection {
  const lk_board *board;
  const char *secret; /* read on the script's thread, since it may come from the environment */
  lk_mesh *mesh;
  lk_parcel *current; /* of the transfer at the head of the lane */

  pthread_mutex_t lock;
  pthread_cond_t has_parcel;
  lk_parcel *first, *last; /* those that are not done */
  int64_t backlog;
  double failed_at; /* or 0 */
  char failure[1024];
  struct connection *next;
} connection;

static connection *connections;

static lk_status join_mesh(connection *self) {
  const lk_board *board = self->board;
  /* A send may come long before its recv, and Gloo's listeners should not stand open meanwhile. */
  for (int member = 0; member < board->size; member++) {
    for (int64_t attempt = 0; !lk_board_entry(board, member, 0); attempt++)
      lk_clock_back_off(attempt, longest_pause_seconds);
  }
  lk_address own = lk_bridge_address();
  lk_note note = {0};
  size_t length = 0;
  LK_TRY(lk_mesh_open(lk_address_describe(&own).host, board->index, board->size, note.bytes,
                      sizeof note.bytes, &length, &self->mesh));
  note.length = length;
  lk_board_leave_note(board, &note);
  for (int member = 0; member < board->size; member++) {
    if (member == board->index) continue;
    const lk_note *theirs = NULL;
    for (int64_t attempt = 0; !(theirs = lk_board_note(board, member)); attempt++)
      lk_clock_back_off(attempt, longest_pause_seconds);
    LK_TRY(lk_mesh_connect(self->mesh, member, theirs->bytes, theirs->length));
  }
  return lk_mesh_exchange_proofs(self->mesh, board, self->secret);
}

static lk_status carry_next(connection *self) {
  pthread_mutex_lock(&self->lock);
  while (!self->first) pthread_cond_wait(&self->has_parcel, &self->lock);
  lk_parcel *parcel = self->first;
  pthread_mutex_unlock(&self->lock);
  LK_TRY(lk_parcel_carry(parcel, self->mesh));

  pthread_mutex_lock(&self->lock);
  self->first = parcel->next;
  self->backlog -= parcel->input_bytes;
  parcel->done = true;
  if (!parcel->awaited) lk_parcel_free(parcel);
  pthread_mutex_unlock(&self->lock);
  lk_bell_ring(&lk_job()->ranks[lk_job_rank()]);
  return LK_OK;
}

/* Needs the lock. */
static void note_failure(connection *self, const char *reason) {
  if (self->failed_at > 0) return;
  snprintf(self->failure, sizeof self->failure, "%s", reason);
  self->failed_at = lk_clock_now();
}

static void *work(void *data) {
  connection *self = data;
  for (lk_status status = join_mesh(self); status == LK_OK;) status = carry_next(self);
  pthread_mutex_lock(&self->lock);
  note_failure(self, lk_error_message());
  pthread_mutex_unlock(&self->lock);
  return NULL;
}

static lk_status connect_link(lk_link *link, const lk_token *token) {
  (void)token;
  if (link->size == 1) return LK_OK;
  static char *secret; /* so that every link has the same, and no listener opens without it */
  lk_address own = lk_bridge_address();
  if (!secret) LK_TRY(lk_secret_for(&own, &secret));
  connection *self = NULL;
  LK_TRY(LK_NEW(self, 1));
  self->secret = secret;
  pthread_mutex_init(&self->lock, NULL);
  pthread_cond_init(&self->has_parcel, NULL);
  self->next = connections;
  link->state = connections = self;
  return LK_OK;
}

static lk_status check(lk_link *link) {
  connection *self = link->state;
  pthread_mutex_lock(&self->lock);
  if (lk_mesh_fault()) note_failure(self, lk_mesh_fault());
  bool failed = self->failed_at > 0 && lk_clock_now() > self->failed_at + diagnosis_seconds;
  pthread_mutex_unlock(&self->lock);
  return failed ? LK_FAIL(LK_ERROR_COMM, "%s", self->failure) : LK_OK;
}

static lk_status submit(lk_link *link, const lk_transfer *transfer) {
  connection *self = link->state;
  if (!self->board) {
    self->board = lk_link_board(link);
    LK_TRY(lk_thread_start("lk-gloo", work, self));
  }
  LK_TRY(lk_parcel_pack(link, transfer, &self->current));
  self->current->awaited = true;
  pthread_mutex_lock(&self->lock);
  *(self->first ? &self->last->next : &self->first) = self->current;
  self->last = self->current;
  self->backlog += self->current->input_bytes;
  pthread_mutex_unlock(&self->lock);
  pthread_cond_signal(&self->has_parcel);
  return LK_OK;
}

static lk_status advance(lk_link *link, lk_transfer *transfer, lk_advance *result) {
  connection *self = link->state;
  *result = LK_FINISHED;
  if (link->size == 1) {
    if (transfer->count && transfer->input != transfer->output)
      memcpy(transfer->output, transfer->input, (size_t)(transfer->count * lk_dtype_size(transfer->dtype)));
    return LK_OK;
  }
  LK_TRY(check(link));
  if (!self->current) LK_TRY(submit(link, transfer));
  lk_parcel *parcel = self->current;
  bool only_sends = parcel->kind == LK_BROADCAST && parcel->root == link->index;
  pthread_mutex_lock(&self->lock);
  bool done = parcel->done, leaves_it = !done && only_sends && self->backlog <= BACKLOG_BYTES;
  if (leaves_it) parcel->awaited = false;
  pthread_mutex_unlock(&self->lock);
  if (done && parcel->output_bytes) memcpy(transfer->output, parcel->output, (size_t)parcel->output_bytes);
  if (done) lk_parcel_free(parcel);
  if (done || leaves_it)
    self->current = NULL;
  else
    *result = LK_STALLED;
  return LK_OK;
}

/* The worker goes on with the last sends, and the rank outlives its peers' last calls. */
static void disconnect(lk_link *link, bool abandon) { (void)link, (void)abandon; }

lk_status lk_plugin_start_v3(void) {
  static const lk_transport transport = {.name = "gloo",
                                         .device_type = LK_DEVICE_CPU,
                                         .connect = connect_link,
                                         .advance = advance,
                                         .check = check,
                                         .disconnect = disconnect};
  lk_transport_register(&transport);
  return LK_OK;
}
