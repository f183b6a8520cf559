#include "capture/state.h"

#include "base/first_failure.h"
#include "base/heap.h"
#include "base/trace.h"
#include "comm/transport.h"

LIST_HEAD(capture_list, lk_capture);

lk_capture *lk_active_capture;
static uint64_t used_devices;
/* Destroying a graph is not safe while another is captured, so a capture that is freed meanwhile waits in
 * `doomed`. */
static struct capture_list alive = LIST_HEAD_INITIALIZER(alive), doomed = LIST_HEAD_INITIALIZER(doomed);

static void set_active(lk_capture *capture) {
  lk_active_capture = capture;
  lk_capturing.number = capture ? capture->number : 0;
}

uint64_t lk_devices_take_used(void) {
  uint64_t used = used_devices;
  used_devices = 0;
  return used;
}

lk_status lk_capture_note_device(const lk_device *device) {
  used_devices |= (uint64_t)1 << device->index;
  LK_REQUIRE(!lk_active_capture || lk_active_capture->device == device,
             "a captured function that works on %s cannot also use %s", lk_active_capture->device->name,
             device->name);
  return LK_OK;
}

void lk_capture_spoil(const char *reason) {
  if (lk_active_capture && !lk_active_capture->spoiled_by) lk_active_capture->spoiled_by = reason;
}

/* Replay hooks */

lk_status lk_capture_add_hook(const lk_replay_hook_type *type, void *state_address) {
  lk_capture *capture = lk_active_capture;
  LK_TRY(LK_RESERVE(capture->hooks, capture->hook_capacity, capture->hook_count + 1));
  LK_TRY(lk_heap_new(state_address, 1, type->state_bytes));
  capture->hooks[capture->hook_count++] = (lk_replay_hook){type, *(void **)state_address};
  return LK_OK;
}

lk_status lk_capture_get_hook(const lk_replay_hook_type *type, void *state_address) {
  const lk_capture *capture = lk_active_capture;
  for (size_t i = 0; i < capture->hook_count; i++) {
    if (capture->hooks[i].type != type) continue;
    *(void **)state_address = capture->hooks[i].state;
    return LK_OK;
  }
  return lk_capture_add_hook(type, state_address);
}

static lk_status close_hooks(const lk_capture *capture) {
  for (size_t i = 0; i < capture->hook_count && !capture->spoiled_by; i++) {
    const lk_replay_hook *hook = &capture->hooks[i];
    if (hook->type->close) LK_TRY(hook->type->close(hook->state));
  }
  return LK_OK;
}

lk_fit lk_capture_fit(const lk_capture *capture) {
  lk_fit fit = capture->graph ? LK_FITS : LK_OUTDATED;
  for (size_t i = 0; i < capture->hook_count && fit != LK_OUTDATED; i++) {
    const lk_replay_hook *hook = &capture->hooks[i];
    lk_fit own = hook->type->fit ? hook->type->fit(hook->state) : LK_FITS;
    fit = LK_MIN(fit, own);
  }
  return fit;
}

/* Freeing */

static void destroy_graph(lk_capture *capture) {
  if (capture->graph) capture->device->table->graph_destroy(capture->device, capture->graph);
  capture->graph = NULL;
}

void lk_capture_free(lk_capture *capture) {
  if (!capture) return;
  LIST_REMOVE(capture, in_list);
  if (lk_active_capture) {
    LIST_INSERT_HEAD(&doomed, capture, in_list);
    return;
  }
  destroy_graph(capture);
  for (size_t i = 0; i < capture->hook_count; i++) {
    const lk_replay_hook *hook = &capture->hooks[i];
    if (hook->type->destroy) hook->type->destroy(hook->state);
    free(hook->state);
  }
  lk_pages_free(capture);
  lk_block_pool_dissolve(capture->device, capture->pool);
  free(capture->hooks);
  free(capture->communicators);
  free(capture);
}

/* Launching */

static lk_status launch(lk_capture *capture, bool is_replay) {
  const lk_replay_hook *first = capture->hooks, *end = is_replay ? first + capture->hook_count : first;
  for (const lk_replay_hook *hook = first; hook != end; hook++) {
    if (hook->type->repeat) LK_TRY(hook->type->repeat(hook->state));
  }
  LK_TRY(lk_pages_send(capture));
  for (const lk_replay_hook *hook = first; hook != end; hook++) {
    if (hook->type->announce) LK_TRY(hook->type->announce(hook->state));
  }
  if (!capture->graph) return LK_FAIL(LK_ERROR_COMM, "the step's collectives have been cancelled");
  /* The graph's collectives run on no stream of ours, so nothing else keeps them behind their group's async
   * ones. */
  lk_device *device = capture->device;
  for (size_t i = 0; i < capture->communicator_count; i++) {
    const lk_communicator *communicator = capture->communicators[i];
    LK_TRY(lk_stream_follow(device, device->compute, device, communicator->stream));
  }
  return device->table->graph_launch(device, capture->graph);
}

static lk_status launch_marked(lk_capture *capture, bool is_replay) {
  bool was_launching = lk_capturing.is_launching;
  lk_capturing.is_launching = true;
  lk_status status = launch(capture, is_replay);
  lk_capturing.is_launching = was_launching;
  return status;
}

lk_status lk_capture_replay(lk_capture *capture) {
  LK_TRACE("capture", "replay");
  LK_REQUIRE(!lk_active_capture && !lk_capture_is_launching(), "a step cannot be replayed inside another");
  return launch_marked(capture, true);
}

/* Capturing */

static lk_status stop(lk_capture *capture, lk_graph **graph) {
  set_active(NULL);
  lk_block_pool_close(capture->device);
  lk_status status = capture->device->table->graph_end(capture->device, graph);
  while (!LIST_EMPTY(&doomed)) lk_capture_free(LIST_FIRST(&doomed));
  return status;
}

static lk_status stop_and_launch(lk_capture *capture) {
  lk_status status = stop(capture, &capture->graph);
  if (status == LK_OK) status = launch_marked(capture, false);
  capture->is_lost = status != LK_OK;
  if (status != LK_OK) lk_error_prefix("the captured work was not done");
  return status;
}

lk_status lk_capture_end_early(const char *reason) {
  lk_capture_spoil(reason);
  return lk_active_capture ? stop_and_launch(lk_active_capture) : LK_OK;
}

static lk_status begin(lk_capture *capture) {
  lk_device *device = capture->device;
  LK_TRY(lk_block_pool_new(device, &capture->pool));
  LK_TRY(device->table->graph_begin(device));
  lk_block_pool_open(device, capture->pool);
  capture->random_start = lk_generator_state();
  set_active(capture);
  return LK_OK;
}

static lk_status run(lk_capture *capture, lk_status (*step)(void *), void *data) {
  LK_TRY(begin(capture));
  lk_first_failure failure = {0};
  lk_first_failure_note(&failure, step(data));
  if (failure.status == LK_OK) lk_first_failure_note(&failure, close_hooks(capture));
  if (lk_active_capture) lk_first_failure_note(&failure, stop_and_launch(capture));
  LK_TRY(lk_first_failure_end(&failure));
  if (!capture->is_lost) return LK_OK;
  return LK_FAIL(LK_ERROR_DEVICE, "the step went on after an error in which its captured work was lost");
}

lk_status lk_capture_run(lk_device *device, lk_status (*step)(void *), void *data, lk_capture **out) {
  static uint64_t made;
  LK_TRACE("capture", "capture");
  LK_REQUIRE(device->table->graph_begin, "work on %s cannot be captured", device->name);
  LK_REQUIRE(!lk_active_capture && !lk_capture_is_launching(), "a step cannot be captured inside another");
  lk_capture *capture = NULL;
  LK_TRY(LK_NEW(capture, 1));
  *capture = (lk_capture){.device = device, .number = ++made};
  LIST_INSERT_HEAD(&alive, capture, in_list);
  lk_status status = run(capture, step, data);
  if (status == LK_OK && capture->spoiled_by) lk_error_set("%s", capture->spoiled_by);
  *out = status == LK_OK && !capture->spoiled_by ? capture : NULL;
  if (!*out) lk_capture_free(capture);
  return status;
}

/* Communicators */

static bool uses_communicator(const lk_capture *capture, const void *communicator) {
  for (size_t i = 0; i < capture->communicator_count; i++) {
    if (capture->communicators[i] == communicator) return true;
  }
  return false;
}

lk_status lk_capture_note_communicator(const void *communicator) {
  lk_capture *capture = lk_active_capture;
  if (uses_communicator(capture, communicator)) return LK_OK;
  LK_TRY(LK_RESERVE(capture->communicators, capture->communicator_capacity, capture->communicator_count + 1));
  capture->communicators[capture->communicator_count++] = communicator;
  return LK_OK;
}

void lk_capture_destroy_graphs_using(const void *communicator) {
  lk_capture *capture = lk_active_capture;
  if (capture) {
    lk_capture_spoil("a collective failed");
    capture->is_lost = true;
    stop(capture, NULL);
  }
  LIST_FOREACH(capture, &alive, in_list) {
    if (uses_communicator(capture, communicator)) destroy_graph(capture);
  }
}
