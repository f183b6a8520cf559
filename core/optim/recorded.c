/* Steps in a recording (device/recording.h). Their kernels read the settings, and the numbers that depend on
 * the step count, from device memory. A replay computes those on the host, as any step does. */
#include "optim/state.h"

#include "autograd/recorded.h"

#include <string.h>

typedef struct recorded_update {
  member *entry;
  lk_tensor *moment[2], *master; /* held, since the graph has their addresses */
} recorded_update;

typedef struct recorded_launch {
  lk_optimizer *optimizer; /* the step's part holds it */
  int moments;
  int64_t count;
  recorded_update *updates;
  lk_optimizer_arguments *sent; /* followed by the updates */
} recorded_launch;

static lk_fit fit_launch(const void *state) {
  const recorded_launch *launch = state;
  for (const recorded_update *update = launch->updates; update < launch->updates + launch->count; update++) {
    const lk_optimizer_state *now = &update->entry->state;
    if (now->moment[0] != update->moment[0] || now->moment[1] != update->moment[1] ||
        now->master != update->master)
      return LK_OUTDATED;
  }
  return LK_FITS;
}

static lk_status repeat_launch(void *state) {
  const recorded_launch *launch = state;
  lk_update *updates = (lk_update *)(launch->sent + 1);
  launch->sent->sgd = launch->optimizer->settings.sgd;
  launch->sent->adam = launch->optimizer->settings.adam;
  for (int64_t i = 0; i < launch->count; i++)
    lk_optimizer_advance(launch->updates[i].entry, launch->moments, launch->sent, &updates[i]);
  return LK_OK;
}

static void release_launch(void *state) {
  const recorded_launch *launch = state;
  for (int64_t i = 0; i < launch->count; i++) {
    lk_tensor_release(launch->updates[i].moment[0]);
    lk_tensor_release(launch->updates[i].moment[1]);
    lk_tensor_release(launch->updates[i].master);
  }
  free(launch->updates);
}

static lk_status add_launch(lk_optimizer *optimizer, member *entry, int moments,
                            lk_optimizer_arguments *arguments) {
  static const lk_part_type type = {sizeof(recorded_launch), .fit = fit_launch, .repeat = repeat_launch,
                                    .destroy = release_launch};
  recorded_launch *launch = NULL;
  void *host = NULL, *device = NULL;
  size_t update_bytes = (size_t)arguments->count * sizeof(lk_update);
  LK_TRY(lk_recording_add_variable(sizeof *arguments + update_bytes, &host, &device));
  LK_TRY(lk_recording_add_part(&type, &launch));
  *launch = (recorded_launch){.optimizer = optimizer, .moments = moments, .sent = host};
  LK_TRY(LK_NEW(launch->updates, arguments->count));
  for (; launch->count < arguments->count; entry++) {
    if (!entry->weights) continue;
    launch->updates[launch->count++] = (recorded_update){
        entry,
        {lk_tensor_retain(entry->state.moment[0]), lk_tensor_retain(entry->state.moment[1])},
        lk_tensor_retain(entry->state.master)};
  }
  *launch->sent = *arguments;
  memcpy(launch->sent + 1, arguments->updates, update_bytes);
  arguments->recorded = device;
  return LK_OK;
}

lk_status lk_optimizer_record_launch(lk_optimizer *optimizer, int64_t first, int moments,
                                     lk_optimizer_arguments *arguments) {
  lk_status status = add_launch(optimizer, &optimizer->members[first], moments, arguments);
  if (status != LK_OK) lk_recording_spoil("it ran out of memory");
  return status;
}

static lk_status repeat_step(void *state) {
  const lk_optimizer *optimizer = *(lk_optimizer **)state;
  for (int64_t i = 0; i < optimizer->count; i++) lk_optimizer_count_step(optimizer->members[i].parameter);
  return LK_OK;
}

static void release_step(void *state) { lk_optimizer_free(*(lk_optimizer **)state); }

lk_status lk_optimizer_record_count(lk_optimizer *optimizer) {
  static const lk_part_type type = {sizeof(lk_optimizer *), .repeat = repeat_step, .destroy = release_step};
  lk_optimizer **held = NULL;
  LK_TRY(lk_recording_add_part(&type, (void *)&held));
  *held = optimizer;
  optimizer->references++;
  return LK_OK;
}

static bool is_ready(const lk_tensor *state, const lk_tensor *parameter) {
  return state && state->dtype == lk_dtype_widened(parameter->dtype) &&
         state->storage->device == parameter->storage->device;
}

static bool lacks_state(const member *entry, int moments) {
  const lk_tensor *parameter = entry->parameter;
  if (!lk_tensor_grad(parameter) || parameter->numel == 0) return false;
  if (lk_parameter_needs_master(parameter) && !is_ready(entry->state.master, parameter)) return true;
  return moments > 0 && !is_ready(entry->state.moment[moments - 1], parameter);
}

lk_status lk_optimizer_record_step(lk_optimizer *optimizer, int moments) {
  for (const member *entry = optimizer->members; entry < optimizer->members + optimizer->count; entry++) {
    if (lacks_state(entry, moments)) return lk_recording_interrupt("an optimizer had to make its state");
    if (lk_tensor_grad(entry->parameter)) LK_TRY(lk_recording_note_tensor(entry->parameter));
  }
  return lk_optimizer_record_count(optimizer);
}
