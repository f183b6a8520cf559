/* Monitors in a captured step. The graph holds their kernels. A replay repeats the host's bookkeeping, and
 * sends the slots' inputs, which reflect the settings and the writes since the last launch. */
#include "ddp/monitor_state.h"

#include "capture/capture.h"

typedef struct captured_use {
  lk_monitor *monitor;
  uint64_t revision, capture;
  bool *written; /* For each replica, this says whether the step writes it outside an optimizer. */

  /* These serve a reduction. */
  lk_slot_input *sent;
  lk_slot_input *buffers; /* These are the buffers' inputs, as they were at capture. */

  /* These serve an optimizer's step. */
  lk_stepper *stepper;
  lk_replica **stepping;
  bool is_first; /* It is the first step since a reduction, so the graph hashes frozen parameters. */
} captured_use;

static lk_status close_use(void *state) {
  captured_use *use = state;
  lk_monitor *monitor = use->monitor;
  lk_monitor_notice_writes(monitor);
  LK_TRY(LK_NEW(use->written, monitor->count + 1));
  for (size_t i = 0; i < monitor->count; i++)
    use->written[i] = monitor->replicas[i]->written_during == use->capture;
  return LK_OK;
}

/* This is the last chance to tell the script's writes from the replay's own. */
static lk_fit fit_use(const void *state) {
  const captured_use *use = state;
  lk_monitor_notice_writes(use->monitor);
  return use->monitor->revision == use->revision ? LK_FITS : LK_OUTDATED;
}

/* It is not known where in the step the writes are made, so they count everywhere. That can hide a fault, but
 * cannot invent one. */
static void repeat_writes(const captured_use *use) {
  for (size_t i = 0; i < use->monitor->count; i++) {
    lk_replica *replica = use->monitor->replicas[i];
    replica->stamp = lk_storage_stamp_of(replica->tensor->storage);
    if (use->written[i]) lk_replica_note_write(replica);
  }
}

static size_t buffer_bytes(const lk_monitor *monitor) {
  return (size_t)monitor->options.buffer_slots * sizeof(lk_slot_input);
}

static lk_status repeat_use(void *state) {
  const captured_use *use = state;
  lk_monitor *monitor = use->monitor;
  if (monitor->revision != use->revision)
    return LK_FAIL(LK_ERROR_ARGUMENT,
                   "the parameters that the ranks compare changed as the step was being replayed");
  repeat_writes(use);
  if (use->stepper) {
    monitor->has_stepped = !use->is_first;
    LK_TRY(lk_stepper_note(use->stepper, use->stepping, monitor, false));
  } else {
    memcpy(&monitor->given[LK_FIRST_BUFFER_SLOT], use->buffers, buffer_bytes(monitor));
    LK_TRY(lk_monitor_fill_inputs(monitor, false));
    memcpy(use->sent, monitor->inputs, (size_t)(monitor->slots + 1) * sizeof *use->sent);
  }
  repeat_writes(use);
  return LK_OK;
}

static void release_use(void *state) {
  const captured_use *use = state;
  lk_monitor_unpin(use->monitor);
  lk_stepper_release(use->stepper);
  free(use->written);
  free(use->buffers);
  free(use->stepping);
}

static lk_status add_use(lk_monitor *monitor, captured_use **out) {
  static const lk_replay_hook_type type = {sizeof(captured_use), close_use, fit_use, repeat_use,
                                           .destroy = release_use};
  LK_TRY(lk_capture_add_hook(&type, out));
  **out = (captured_use){monitor, monitor->revision, .capture = lk_capture_number()};
  lk_monitor_pin(monitor);
  return LK_OK;
}

static lk_status spoil_on_failure(lk_status status) {
  if (status != LK_OK) lk_capture_spoil("it ran out of memory");
  return status;
}

static lk_status add_encoding(lk_monitor *monitor, lk_slot_input **host, const void **device) {
  captured_use *use = NULL;
  LK_TRY(add_use(monitor, &use));
  LK_TRY(LK_NEW(use->buffers, monitor->options.buffer_slots + 1));
  memcpy(use->buffers, &monitor->given[LK_FIRST_BUFFER_SLOT], buffer_bytes(monitor));
  LK_TRY(lk_capture_add_variable((size_t)(monitor->slots + 1) * sizeof(lk_slot_input), (void **)host,
                                 (void **)device));
  use->sent = *host;
  return LK_OK;
}

lk_status lk_monitor_capture_encode(lk_monitor *monitor, lk_slot_input **host, const void **device) {
  return spoil_on_failure(add_encoding(monitor, host, device));
}

static lk_status add_step(lk_stepper *stepper, lk_monitor *monitor) {
  captured_use *use = NULL;
  LK_TRY(add_use(monitor, &use));
  use->stepper = stepper;
  stepper->references++;
  use->is_first = !monitor->has_stepped;
  LK_TRY(LK_NEW(use->stepping, stepper->parameters.count));
  for (int64_t i = 0; i < stepper->parameters.count; i++) use->stepping[i] = stepper->stepping[i];
  return LK_OK;
}

lk_status lk_stepper_capture(lk_stepper *stepper, lk_monitor *monitor) {
  return spoil_on_failure(add_step(stepper, monitor));
}
