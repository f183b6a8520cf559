#include "device/recording_state.h"

#include "base/first_failure.h"
#include "base/heap.h"
#include "base/trace.h"

LIST_HEAD(recording_list, lk_recording);

lk_recording *lk_active_recording;
static lk_recording *in_launch;
static uint64_t used_devices;
/* Destroying a graph is not safe while another is recorded, so the collector's victims wait. */
static struct recording_list alive = LIST_HEAD_INITIALIZER(alive), doomed = LIST_HEAD_INITIALIZER(doomed);

uint64_t lk_recording_number(void) { return lk_active_recording ? lk_active_recording->number : 0; }

lk_recording *lk_recording_in_launch(void) { return in_launch; }

uint64_t lk_devices_take_used(void) {
  uint64_t used = used_devices;
  used_devices = 0;
  return used;
}

lk_status lk_recording_note_device(const lk_device *device) {
  used_devices |= (uint64_t)1 << device->index;
  LK_REQUIRE(!lk_active_recording || lk_active_recording->device == device,
             "a captured function that works on %s cannot also use %s", lk_active_recording->device->name,
             device->name);
  return LK_OK;
}

lk_status lk_recording_refuse(const char *deed) {
  LK_REQUIRE(!lk_active_recording, "a captured function cannot %s", deed);
  return LK_OK;
}

void lk_recording_spoil(const char *reason) {
  if (lk_active_recording && !lk_active_recording->spoiled_by) lk_active_recording->spoiled_by = reason;
}

/* Parts */

lk_status lk_recording_add_part(const lk_part_type *type, void *state_address) {
  lk_recording *recording = lk_active_recording;
  LK_TRY(LK_RESERVE(recording->parts, recording->part_capacity, recording->part_count + 1));
  LK_TRY(lk_heap_new(state_address, 1, type->state_bytes));
  recording->parts[recording->part_count++] = (lk_part){type, *(void **)state_address};
  return LK_OK;
}

lk_status lk_recording_get_part(const lk_part_type *type, void *state_address) {
  const lk_recording *recording = lk_active_recording;
  for (size_t i = 0; i < recording->part_count; i++) {
    if (recording->parts[i].type != type) continue;
    *(void **)state_address = recording->parts[i].state;
    return LK_OK;
  }
  return lk_recording_add_part(type, state_address);
}

static lk_status close_parts(const lk_recording *recording) {
  for (size_t i = 0; i < recording->part_count && !recording->spoiled_by; i++) {
    const lk_part *part = &recording->parts[i];
    if (part->type->close) LK_TRY(part->type->close(part->state));
  }
  return LK_OK;
}

lk_fit lk_recording_fit(const lk_recording *recording) {
  lk_fit fit = recording->graph ? LK_FITS : LK_OUTDATED;
  for (size_t i = 0; i < recording->part_count && fit != LK_OUTDATED; i++) {
    const lk_part *part = &recording->parts[i];
    lk_fit own = part->type->fit ? part->type->fit(part->state) : LK_FITS;
    fit = LK_MIN(fit, own);
  }
  return fit;
}

/* Freeing */

static void destroy_graph(lk_recording *recording) {
  if (recording->graph) recording->device->table->graph_destroy(recording->device, recording->graph);
  recording->graph = NULL;
}

void lk_recording_free(lk_recording *recording) {
  if (!recording) return;
  LIST_REMOVE(recording, in_list);
  if (lk_active_recording) {
    LIST_INSERT_HEAD(&doomed, recording, in_list);
    return;
  }
  destroy_graph(recording);
  for (size_t i = 0; i < recording->part_count; i++) {
    const lk_part *part = &recording->parts[i];
    if (part->type->destroy) part->type->destroy(part->state);
    free(part->state);
  }
  lk_pages_free(recording);
  lk_block_pool_dissolve(recording->device, recording->pool);
  free(recording->parts);
  free(recording->communicators);
  free(recording);
}

/* Launching */

static lk_status launch(lk_recording *recording, bool is_replay) {
  const lk_part *first = recording->parts, *end = is_replay ? first + recording->part_count : first;
  for (const lk_part *part = first; part != end; part++) {
    if (part->type->repeat) LK_TRY(part->type->repeat(part->state));
  }
  LK_TRY(lk_pages_send(recording));
  for (const lk_part *part = first; part != end; part++) {
    if (part->type->announce) LK_TRY(part->type->announce(part->state));
  }
  if (!recording->graph) return LK_FAIL(LK_ERROR_COMM, "the step's collectives have been cancelled");
  /* The graph's collectives run on no stream of ours, so nothing else keeps them behind an async one. */
  lk_device *device = recording->device;
  if (recording->communicator_count > 0)
    LK_TRY(lk_stream_follow(device, device->compute, device, device->communication));
  return device->table->graph_launch(device, recording->graph);
}

static lk_status launch_marked(lk_recording *recording, bool is_replay) {
  lk_recording *outer = in_launch;
  in_launch = recording;
  lk_status status = launch(recording, is_replay);
  in_launch = outer;
  return status;
}

lk_status lk_recording_replay(lk_recording *recording) {
  LK_TRACE("capture", "replay");
  LK_REQUIRE(!lk_active_recording && !in_launch, "a step cannot be replayed inside another");
  return launch_marked(recording, true);
}

/* Recording */

static lk_status stop(lk_recording *recording, lk_graph **graph) {
  lk_active_recording = NULL;
  lk_block_pool_close(recording->device);
  lk_status status = recording->device->table->graph_end(recording->device, graph);
  while (!LIST_EMPTY(&doomed)) lk_recording_free(LIST_FIRST(&doomed));
  return status;
}

static lk_status stop_and_launch(lk_recording *recording) {
  lk_status status = stop(recording, &recording->graph);
  if (status == LK_OK) status = launch_marked(recording, false);
  recording->is_lost = status != LK_OK;
  if (status != LK_OK) lk_error_prefix("the recorded work was not done");
  return status;
}

lk_status lk_recording_interrupt(const char *reason) {
  lk_recording_spoil(reason);
  return lk_active_recording ? stop_and_launch(lk_active_recording) : LK_OK;
}

static lk_status begin(lk_recording *recording) {
  lk_device *device = recording->device;
  /* The cache cannot be emptied from here on, so the pool must not find it in the way. */
  lk_memory_empty_cache(device);
  LK_TRY(lk_block_pool_new(&recording->pool));
  LK_TRY(device->table->graph_begin(device));
  lk_block_pool_open(device, recording->pool);
  recording->random_start = lk_generator_state();
  lk_active_recording = recording;
  return LK_OK;
}

static lk_status run(lk_recording *recording, lk_status (*step)(void *), void *data) {
  LK_TRY(begin(recording));
  lk_first_failure failure = {0};
  lk_first_failure_note(&failure, step(data));
  if (failure.status == LK_OK) lk_first_failure_note(&failure, close_parts(recording));
  if (lk_active_recording) lk_first_failure_note(&failure, stop_and_launch(recording));
  LK_TRY(lk_first_failure_end(&failure));
  if (!recording->is_lost) return LK_OK;
  return LK_FAIL(LK_ERROR_DEVICE, "the step went on after an error in which its recorded work was lost");
}

lk_status lk_record(lk_device *device, lk_status (*step)(void *), void *data, lk_recording **out) {
  static uint64_t made;
  LK_TRACE("capture", "record");
  LK_REQUIRE(device->table->graph_begin, "work on %s cannot be recorded", device->name);
  LK_REQUIRE(!lk_active_recording && !in_launch, "a step cannot be recorded inside another");
  lk_recording *recording = NULL;
  LK_TRY(LK_NEW(recording, 1));
  *recording = (lk_recording){.device = device, .number = ++made};
  LIST_INSERT_HEAD(&alive, recording, in_list);
  lk_status status = run(recording, step, data);
  if (status == LK_OK && recording->spoiled_by) lk_error_set("%s", recording->spoiled_by);
  *out = status == LK_OK && !recording->spoiled_by ? recording : NULL;
  if (!*out) lk_recording_free(recording);
  return status;
}

/* Communicators */

static bool uses_communicator(const lk_recording *recording, const void *communicator) {
  for (size_t i = 0; i < recording->communicator_count; i++) {
    if (recording->communicators[i] == communicator) return true;
  }
  return false;
}

lk_status lk_recording_note_communicator(const void *communicator) {
  lk_recording *recording = lk_active_recording;
  if (uses_communicator(recording, communicator)) return LK_OK;
  LK_TRY(LK_RESERVE(recording->communicators, recording->communicator_capacity,
                    recording->communicator_count + 1));
  recording->communicators[recording->communicator_count++] = communicator;
  return LK_OK;
}

void lk_recordings_release_communicator(const void *communicator) {
  lk_recording *recording = lk_active_recording;
  if (recording) {
    lk_recording_spoil("a collective failed");
    recording->is_lost = true;
    stop(recording, NULL);
  }
  LIST_FOREACH(recording, &alive, in_list) {
    if (uses_communicator(recording, communicator)) destroy_graph(recording);
  }
}
