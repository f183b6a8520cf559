/* The host's bookkeeping for a reduction and for a step. A replayed step repeats it without launching any
 * kernel. */
#include "ddp/monitor_state.h"

static lk_status add_input(lk_replica *replica, bool adds_piece) {
  lk_monitor *monitor = replica->monitor;
  lk_slot_input *input = &monitor->inputs[replica->slot];
  input->flags |= LK_INPUT_CURRENT | (replica->steps ? LK_INPUT_POST_STEP : 0) |
                  (replica->is_dirty ? LK_INPUT_DIRTY : 0) |
                  (replica->needs_whole_hash ? LK_INPUT_HASH_WHOLE : 0);
  input->key += replica->key;
  input->post_step += replica->post_step;
  bool is_unchanged_since_step =
      replica->steps == 1 && !replica->is_dirty && replica->slot >= monitor->first_hint;
  replica->needs_whole_hash = false;
  replica->steps = 0;
  replica->post_step = 0;
  if (is_unchanged_since_step && replica->is_near && monitor->options.device->table->host_memory) {
    /* Hashing it again would give the same digest. */
    lk_slot_digests *digests = &lk_slots_after(lk_monitor_header(monitor))[replica->slot];
    lk_monitor_header(monitor)->total += digests->current = digests->post_step;
    return LK_OK;
  }
  if (!adds_piece && replica->tensor->storage->device == monitor->options.device) return LK_OK;
  return lk_monitor_add_piece(monitor, replica->tensor, replica->slot, false, &input->current);
}

lk_status lk_monitor_fill_inputs(lk_monitor *monitor, bool adds_pieces) {
  size_t bytes = (size_t)monitor->slots * sizeof(lk_slot_input);
  memcpy(monitor->inputs, monitor->given, bytes);
  memset(monitor->given, 0, bytes);
  monitor->inputs[monitor->slots] = (lk_slot_input){.key = monitor->next_salt};
  monitor->encodings++;
  monitor->has_stepped = false;
  for (size_t i = 0; i < monitor->count; i++) {
    if (!monitor->replicas[i]->is_exempt) LK_TRY(add_input(monitor->replicas[i], adds_pieces));
  }
  return LK_OK;
}

static lk_status note_post_step(lk_replica *replica, uint32_t settings, bool adds_piece) {
  replica->is_dirty = false;
  if (replica->is_exempt) return LK_OK;
  replica->steps++;
  replica->is_near = replica->tensor->storage->device == replica->monitor->options.device;
  replica->post_step += settings;
  if (!adds_piece && replica->is_near) return LK_OK;
  return lk_monitor_add_piece(replica->monitor, replica->tensor, replica->slot, false, &replica->post_step);
}

lk_status lk_stepper_note(lk_stepper *stepper, lk_replica *const *stepping, lk_monitor *monitor,
                          bool adds_pieces) {
  for (int64_t i = 0; i < stepper->parameters.count; i++) {
    if (!stepping[i]) continue;
    stepping[i]->was_ever_stepped = true;
    LK_TRY(note_post_step(
        stepping[i], stepper->settings_are_hints ? 0 : stepper->sums[stepper->groups[i] + 1], adds_pieces));
  }
  for (int hint = 0; hint < LK_HINT_SLOTS; hint++) {
    lk_slot_input *input = &monitor->given[monitor->first_hint + hint];
    *input = (lk_slot_input){LK_INPUT_POST_STEP | LK_INPUT_DIRTY,
                             .post_step = input->post_step + stepper->hints[hint]};
  }
  if (monitor->has_stepped) return LK_OK;

  /* Whatever was moved apart for the backward must be back by the first step after it. No step writes a
   * frozen parameter, so this step takes its `post_step` digest. */
  monitor->has_stepped = true;
  for (size_t i = 0; i < monitor->count; i++) {
    lk_replica *replica = monitor->replicas[i];
    if (adds_pieces) lk_replica_notice_write(replica);
    replica->is_dirty = false;
    if (!replica->steps && !lk_tensor_requires_grad(replica->tensor))
      LK_TRY(note_post_step(replica, 0, adds_pieces));
  }
  monitor->steps++;
  return LK_OK;
}
