/* This transport moves CPU tensors between hosts. Gloo blocks, so each communicator has a worker thread that
 * takes its parcels in order. Only calls that all members agree on reach Gloo, except for a send, which waits
 * there for its recv. */
#include "backends/gloo/parcel.h"
#include "backends/gloo/proof.h"
#include "base/heap.h"
#include "base/threads.h"
#include "comm/group.h"
#include "device/plugin.h"
#include "job/futex.h"
#include "net/secret.h"
#include "rendezvous/bridge.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

/* As on shared memory, a send returns before its receiver has arrived, unless more than this is queued. */
enum { BACKLOG_BYTES = 512 << 10 };

/* Gloo is the first to notice that a peer has died, but the host leader can say which rank it was and why. A
 * failure is therefore held back for `diagnosis_seconds`. */
static const double diagnosis_seconds = 1, longest_pause_seconds = 0.01;

/* A connection lasts as long as the process, since its worker may never return from Gloo. */
typedef struct connection {
  const lk_board *board;
  const char *secret; /* The script's thread reads the secret, since it may come from the environment. */
  lk_mesh *mesh;
  lk_parcel *current; /* This parcel holds the transfer at the head of the channel. */

  pthread_mutex_t lock;
  pthread_cond_t has_parcel;
  lk_parcel *first, *last; /* These are the parcels that are not done. */
  int64_t backlog;
  double failed_at; /* It is 0 until a failure. */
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
  lk_futex_wake(lk_job_own_status());
  return LK_OK;
}

/* The caller holds the lock. */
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

static lk_status connect_communicator(lk_communicator *communicator, const lk_unique_id *unique_id) {
  (void)unique_id;
  if (communicator->size == 1) return LK_OK;
  /* It is read once, so that every communicator has the same one, and no listener opens without it. */
  static char *secret;
  lk_address own = lk_bridge_address();
  if (!secret) LK_TRY(lk_secret_for(&own, &secret));
  connection *self = NULL;
  LK_TRY(LK_NEW(self, 1));
  self->secret = secret;
  pthread_mutex_init(&self->lock, NULL);
  pthread_cond_init(&self->has_parcel, NULL);
  self->next = connections;
  communicator->state = connections = self;
  return LK_OK;
}

static lk_status check(lk_communicator *communicator) {
  connection *self = communicator->state;
  pthread_mutex_lock(&self->lock);
  if (lk_mesh_fault()) note_failure(self, lk_mesh_fault());
  bool failed = self->failed_at > 0 && lk_clock_now() > self->failed_at + diagnosis_seconds;
  pthread_mutex_unlock(&self->lock);
  return failed ? LK_FAIL(LK_ERROR_COMM, "%s", self->failure) : LK_OK;
}

static lk_status submit(lk_communicator *communicator, const lk_transfer *transfer) {
  connection *self = communicator->state;
  if (!self->board) {
    self->board = lk_communicator_board(communicator);
    LK_TRY(lk_thread_start("lk-gloo", work, self));
  }
  LK_TRY(lk_parcel_pack(communicator, transfer, &self->current));
  self->current->awaited = true;
  pthread_mutex_lock(&self->lock);
  *(self->first ? &self->last->next : &self->first) = self->current;
  self->last = self->current;
  self->backlog += self->current->input_bytes;
  pthread_mutex_unlock(&self->lock);
  pthread_cond_signal(&self->has_parcel);
  return LK_OK;
}

static lk_status advance(lk_communicator *communicator, lk_transfer *transfer, lk_advance *result) {
  connection *self = communicator->state;
  *result = LK_FINISHED;
  if (communicator->size == 1) {
    if (transfer->count && transfer->input != transfer->output)
      memcpy(transfer->output, transfer->input, (size_t)(transfer->count * lk_dtype_size(transfer->dtype)));
    return LK_OK;
  }
  LK_TRY(check(communicator));
  if (!self->current) LK_TRY(submit(communicator, transfer));
  lk_parcel *parcel = self->current;
  bool only_sends = parcel->kind == LK_BROADCAST && parcel->root == communicator->index;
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

/* There is nothing to close. The worker goes on with the last sends, and the rank outlives its peers' last
 * calls. */
static void disconnect(lk_communicator *communicator, bool abandon) { (void)communicator, (void)abandon; }

lk_status lk_plugin_start_v3(void) {
  static const lk_transport transport = {.name = "gloo",
                                         .device_type = LK_DEVICE_CPU,
                                         .connect = connect_communicator,
                                         .advance = advance,
                                         .check = check,
                                         .disconnect = disconnect};
  lk_transport_register(&transport);
  return LK_OK;
}
