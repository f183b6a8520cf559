#include "capture/optimizers.h"

#include "capture/tensors.h"

#include <string.h>

typedef struct captured_update {
  member *entry;
  lk_tensor *moment[2], *master; /* held, since the graph has their addresses */
} captured_update;

typedef struct captured_launch {
  lk_optimizer *optimizer; /* the step's hook holds it */
  int moments;
  int64_t count;
  captured_update *updates;
  lk_optimizer_arguments *sent; /* followed by the updates */
} captured_launch;

static lk_fit fit_launch(const void *state) {
  const captured_launch *launch = state;
  for (const captured_update *update = launch->updates; update < launch->updates + launch->count; update++) {
    const lk_optimizer_state *now = &update->entry->state;
    if (now->moment[0] != update->moment[0] || now->moment[1] != update->moment[1] ||
        now->master != update->master)
      return LK_OUTDATED;
  }
  return LK_FITS;
}

static lk_status repeat_launch(void *state) {
  const captured_launch *launch = state;
  lk_update *updates = (lk_update *)(launch->sent + 1);
  launch->sent->sgd = launch->optimizer->settings.sgd;
  launch->sent->adam = launch->optimizer->settings.adam;
  for (int64_t i = 0; i < launch->count; i++)
    lk_optimizer_advance(launch->updates[i].entry, launch->moments, launch->sent, &updates[i]);
  return LK_OK;
}

static void release_launch(void *state) {
  const captured_launch *launch = state;
  for (int64_t i = 0; i < launch->count; i++) {
    lk_tensor_release(launch->updates[i].moment[0]);
    lk_tensor_release(launch->updates[i].moment[1]);
    lk_tensor_release(launch->updates[i].master);
  }
  free(launch->updates);
}

static lk_status add_launch(lk_optimizer *optimizer, member *entry, int moments,
                            lk_optimizer_arguments *arguments) {
  static const lk_replay_hook_type type = {sizeof(captured_launch), .fit = fit_launch,
                                           .repeat = repeat_launch, .destroy = release_launch};
  captured_launch *launch = NULL;
  void *host = NULL, *device = NULL;
  size_t update_bytes = (size_t)arguments->count * sizeof(lk_update);
  LK_TRY(lk_capture_add_variable(sizeof *arguments + update_bytes, &host, &device));
  LK_TRY(lk_capture_add_hook(&type, &launch));
  *launch = (captured_launch){.optimizer = optimizer, .moments = moments, .sent = host};
  LK_TRY(LK_NEW(launch->updates, arguments->count));
  for (; launch->count < arguments->count; entry++) {
    if (!entry->weights) continue;
    launch->updates[launch->count++] = (captured_update){
        entry,
        {lk_tensor_retain(entry->state.moment[0]), lk_tensor_retain(entry->state.moment[1])},
        lk_tensor_retain(entry->state.master)};
  }
  *launch->sent = *arguments;
  memcpy(launch->sent + 1, arguments->updates, update_bytes);
  arguments->captured = device;
  return LK_OK;
}

lk_status lk_capture_optimizer_launch(lk_optimizer *optimizer, int64_t first, int moments,
                                      lk_optimizer_arguments *arguments) {
  lk_status status = add_launch(optimizer, &optimizer->members[first], moments, arguments);
  if (status != LK_OK) lk_capture_spoil("it ran out of memory");
  return status;
}

static lk_status repeat_step(void *state) {
  const lk_optimizer *optimizer = *(lk_optimizer **)state;
  for (int64_t i = 0; i < optimizer->count; i++) lk_optimizer_count_step(optimizer->members[i].parameter);
  return LK_OK;
}

static void release_step(void *state) { lk_optimizer_free(*(lk_optimizer **)state); }

lk_status lk_capture_optimizer_count(lk_optimizer *optimizer) {
  static const lk_replay_hook_type type = {sizeof(lk_optimizer *), .repeat = repeat_step,
                                           .destroy = release_step};
  lk_optimizer **held = NULL;
  LK_TRY(lk_capture_add_hook(&type, (void *)&held));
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

lk_status lk_capture_optimizer_step(lk_optimizer *optimizer, int moments) {
  for (const member *entry = optimizer->members; entry < optimizer->members + optimizer->count; entry++) {
    if (lacks_state(entry, moments)) return lk_capture_interrupt("an optimizer had to make its state");
    if (lk_tensor_grad(entry->parameter)) LK_TRY(lk_capture_note_tensor(entry->parameter));
  }
  return lk_capture_optimizer_count(optimizer);
}
