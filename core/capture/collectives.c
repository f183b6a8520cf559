#include "capture/collectives.h"

#include "comm/generation.h"
#include "comm/observer.h"
#include "comm/progress.h"

#include <stdio.h>
#include <string.h>

/* Parties */

static lk_party *watched;

void lk_party_watch(lk_party *party) { watched = party; }

void lk_party_clear(lk_party *party) {
  if (watched == party) watched = NULL;
  free(party->groups);
  *party = (lk_party){0};
}

static lk_status add_group(lk_party *party, lk_group *group) {
  for (size_t i = 0; i < party->count; i++) {
    if (party->groups[i] == group) return LK_OK;
  }
  LK_TRY(LK_RESERVE(party->groups, party->capacity, party->count + 1));
  party->groups[party->count++] = group;
  return LK_OK;
}

lk_status lk_party_agree(const lk_party *party, uint8_t *values, int count) {
  if (party->count == 0) return LK_OK;
  LK_AUTO lk_tensor *shared = NULL;
  LK_TRY(lk_tensor_new(&(lk_shape){1, {count}}, LK_UINT8, lk_device_cpu(), &shared));
  LK_TRY(lk_tensor_write(shared, values));
  lk_request request = {.kind = LK_ALL_REDUCE,
                        .tensor = shared,
                        .op = LK_MIN_OP,
                        .purpose = "lk.capture, whose function these ranks must call together",
                        .is_unasked = true};
  for (size_t i = 0; i < party->count; i++) LK_TRY(lk_collective(party->groups[i], &request, NULL));
  return lk_tensor_read(shared, values);
}

/* Calls */

typedef struct captured_call {
  lk_group *group;
  lk_channel *channel;
  lk_descriptor call;
  int root;
  bool asked;         /* This is the opposite of lk_request's `is_unasked`. */
  lk_descriptor next; /* The coming replay will post this descriptor. */
} captured_call;

typedef struct captured_calls {
  captured_call *items;
  size_t count, capacity;
} captured_calls;

static captured_calls *replaying;

static lk_status close_calls(void *state) {
  (void)state;
  const lk_work *work = lk_works_find_undelivered(lk_capture_number());
  LK_REQUIRE(!work, "a captured function must wait for its async calls, but did not for the %s at %s",
             lk_collective_name(work->call.kind), work->call.site.text);
  return LK_OK;
}

static lk_fit fit_calls(const void *state) {
  const captured_calls *all = state;
  for (size_t i = 0; i < all->count; i++) {
    if (all->items[i].channel->board.name.generation != lk_generation()) return LK_UNFIT;
  }
  return LK_FITS;
}

static lk_status begin_replay(void *state) {
  replaying = state;
  for (size_t i = 0; i < replaying->count; i++) replaying->items[i].next = replaying->items[i].call;
  return LK_OK;
}

void lk_captured_call_rename(const lk_group *group, const char *captured_purpose, const char *purpose) {
  for (size_t i = 0; i < replaying->count; i++) {
    captured_call *entry = &replaying->items[i];
    if (entry->group == group && strcmp(entry->call.purpose, captured_purpose) == 0)
      snprintf(entry->next.purpose, sizeof entry->next.purpose, "%s", purpose);
  }
}

/* Posts a captured call again. The work has no transport, since the graph moves the data. A gather has the
 * sizes that the ranks captured together, so it need not wait for their descriptors. */
static lk_status post_again(const captured_call *entry, lk_work *work) {
  work->group = entry->group;
  work->channel = entry->channel;
  work->call = entry->next;
  work->call.eager = !entry->channel->is_typed;
  work->transfer.root = entry->root;
  work->prepared = true;
  LK_TRY(LK_NEW(work->rows, entry->group->size));
  LK_TRY(lk_progress_check_may_start());
  if (entry->asked) lk_comm_observer->before_call(work->call.kind, &work->call.site);
  LK_TRY(lk_progress_submit(work, false));
  if (entry->asked) lk_job_count_collective();
  lk_progress_await(work);
  return lk_work_status(work);
}

static lk_status announce_calls(void *state) {
  const captured_calls *all = state;
  for (size_t i = 0; i < all->count; i++) {
    lk_work *work = NULL;
    LK_TRY(LK_NEW(work, 1));
    lk_status status = post_again(&all->items[i], work);
    lk_work_destroy(work);
    LK_TRY(status);
  }
  return LK_OK;
}

static void free_calls(void *state) { free(((captured_calls *)state)->items); }

static const lk_replay_hook_type type = {sizeof(captured_calls), close_calls,    fit_calls,
                                         begin_replay,           announce_calls, free_calls};

/* This delivers the abandoned works now, because the step's first call would otherwise do so inside the
 * capture. */
lk_status lk_calls_prepare_capture(void) { return lk_works_tidy(NULL); }

lk_status lk_capture_watch_calls(void) {
  captured_calls *all = NULL;
  return lk_capture_add_hook(&type, &all);
}

/* Inside a wait, NCCL may still be adding to the graph, so the capture cannot be ended there. */
void lk_capture_make_way(void) {
  static const char reason[] = "a prompt ran inside it";
  lk_wait wait;
  uint32_t generation = 0;
  lk_capture_spoil(reason);
  if (lk_is_capturing() && !lk_progress_current_wait(&wait, &generation)) lk_capture_interrupt(reason);
}

lk_status lk_captured_call_admit(lk_work *work) {
  lk_collective_kind kind = work->call.kind;
  bool is_on_gpu = work->call.device_type > LK_DEVICE_CPU, is_paired = kind == LK_SEND || kind == LK_RECV;
  if (watched && is_on_gpu && !is_paired && work->group->size > 1) LK_TRY(add_group(watched, work->group));
  if (work->is_not_replayed) work->capture = lk_capture_number();
  if (!lk_is_capturing() || work->is_not_replayed) return LK_OK;
  if (is_paired) return lk_capture_refuse("send or receive; do that before or after calling it");
  LK_REQUIRE(is_on_gpu,
             "a captured function cannot make a call on the CPU (%s%s%s), which a replay would leave out",
             lk_collective_name(kind), work->call.purpose[0] ? " for " : "", work->call.purpose);
  lk_communicator *communicator = &work->channel->communicators[work->call.device_type];
  if (!communicator->device) return lk_capture_interrupt("it made the first call in a group");

  captured_calls *all = NULL;
  LK_TRY(lk_capture_get_hook(&type, &all));
  LK_TRY(LK_RESERVE(all->items, all->capacity, all->count + 1));
  LK_TRY(lk_capture_note_communicator(communicator));
  communicator->was_captured = true;
  work->capture = lk_capture_number();
  work->call.captured_as = work->channel->submitted + 1;
  return LK_OK;
}

/* lk_captured_call_admit has reserved room for the entry. */
void lk_captured_call_add(const lk_work *work, bool asked) {
  captured_calls *all = NULL;
  if (!lk_is_capturing() || work->is_not_replayed || lk_capture_get_hook(&type, &all) != LK_OK) return;
  all->items[all->count++] = (captured_call){.group = work->group,
                                             .channel = work->channel,
                                             .call = work->call,
                                             .root = work->transfer.root,
                                             .asked = asked};
}
