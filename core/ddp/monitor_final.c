/* Takes a monitor's last digests, which no later reduction can carry. They are compared at exit. */
#include "ddp/monitor_state.h"

#include "base/first_failure.h"
#include "capture/capture.h"
#include "tensor/copy.h"

/* Returns whether backward or autograd.grad has given the replica gradients that the script cannot have
 * averaged by hand. A collective of one number is taken to be a metric. */
static bool has_trained_alone(const lk_replica *replica) {
  const lk_leaf *leaf = lk_node_leaf(lk_tensor_node(replica->tensor));
  return leaf && (leaf->slot.accumulated.serial || leaf->slot.returned.serial) &&
         lk_shared_elements() - leaf->slot.shared_before < LK_MAX(replica->tensor->numel, 2);
}

static lk_status describe(lk_monitor *monitor, lk_final_slot *slots) {
  lk_monitor_notice_writes(monitor);
  for (size_t i = 0; i < monitor->count; i++) {
    const lk_replica *replica = monitor->replicas[i];
    lk_final_slot *slot = &slots[replica->slot];
    if (replica->is_exempt) continue;
    slot->is_present = true;
    slot->has_post_step |= replica->steps > 0;
    slot->is_dirty |= replica->is_dirty;
    slot->was_ever_stepped |= replica->was_ever_stepped;
    slot->was_written |= lk_replica_was_written(replica);
    slot->is_doubtful |= monitor->encodings == 0 && has_trained_alone(replica);
    slot->key += replica->key;
    slot->post_step += replica->post_step;
    LK_TRY(lk_monitor_add_piece(monitor, replica->tensor, replica->slot, true, &slot->whole));
  }
  return lk_monitor_launch_pieces(monitor, false);
}

/* The collector may finalize a monitor in any allocation, where it must not wait, allocate a tensor or add to
 * a graph. */
static bool is_simple_to_hash(const lk_monitor *monitor) {
  for (size_t i = 0; i < monitor->count; i++) {
    const lk_tensor *tensor = monitor->replicas[i]->tensor;
    const lk_device *device = tensor->storage->device;
    if (!lk_tensor_is_contiguous(tensor) ||
        (device != monitor->options.device && !device->table->host_memory))
      return false;
  }
  return !lk_is_capturing();
}

/* Completes `final` with the device's sums, which are then no longer needed. */
static void collect(lk_monitor *monitor, lk_digest_header *header) {
  const lk_slot_digests *digests = lk_slots_after(header);
  bool differed = false;
  for (int i = 0; i < monitor->slots && monitor->final; i++) {
    lk_final_slot *slot = &monitor->final[i];
    slot->whole += digests[i].current;
    slot->post_step += digests[i].post_step;
    bool differs = slot->is_present && (digests[i].latest & LK_FOUND_CURRENT_DIFFERS);
    slot->is_doubtful |= differs;
    differed |= differs;
  }
  /* If the replicas were equal in a later reduction, the script has put the difference right. */
  if (!differed && monitor->encodings >= monitor->reported_after) monitor->reported_after = 0;
  monitor->may_have_alarm = false;
  lk_tensor_clear(&monitor->state);
}

static lk_status finalize(lk_monitor *monitor) {
  lk_status status = LK_OK;
  monitor->is_finalized = true;
  if (monitor->members > 1) status = LK_NEW(monitor->final, monitor->slots);
  if (monitor->final) status = describe(monitor, monitor->final);
  if (status != LK_OK) {
    free(monitor->final);
    monitor->final = NULL;
  }
  lk_monitor_clear_pieces(monitor);
  lk_monitor_drop_replicas(monitor);
  if (monitor->options.device->table->host_memory) collect(monitor, lk_monitor_header(monitor));
  return status;
}

void lk_monitor_finalize(lk_monitor *monitor) {
  monitor->is_abandoned = true;
  if (monitor->is_finalized || monitor->users > 0 || (monitor->members > 1 && !is_simple_to_hash(monitor)))
    return;
  lk_first_failure interrupted = {0};
  lk_first_failure_note(&interrupted, LK_ERROR_ARGUMENT); /* This keeps the message of any current error. */
  finalize(monitor);
  lk_first_failure_end(&interrupted);
}

void lk_monitor_pin(lk_monitor *monitor) {
  monitor->references++;
  monitor->users++;
}

void lk_monitor_unpin(lk_monitor *monitor) {
  if (--monitor->users == 0 && monitor->is_abandoned) lk_monitor_finalize(monitor);
  lk_monitor_release(monitor);
}

/* This waits for the device, so any script code may run meanwhile, and may fetch the sums first. */
static lk_status fetch_sums(lk_monitor *monitor) {
  LK_AUTO lk_tensor *state = lk_tensor_retain(monitor->state);
  LK_AUTO lk_tensor *copy = NULL;
  LK_TRY(lk_tensor_duplicate(state, LK_INT32, lk_device_cpu(), &copy));
  if (monitor->state) collect(monitor, lk_tensor_data(copy));
  return LK_OK;
}

lk_status lk_monitors_finish_abandoned(void) {
  lk_monitor *monitor = NULL;
  LIST_FOREACH(monitor, &lk_monitors, in_all) {
    if (monitor->is_abandoned) lk_monitor_finalize(monitor);
  }
  monitor = LIST_FIRST(&lk_monitors);
  while (monitor && !lk_is_capturing()) {
    if (!monitor->is_abandoned || !monitor->final || !monitor->state) {
      monitor = LIST_NEXT(monitor, in_all);
      continue;
    }
    monitor->references++;
    lk_status status = fetch_sums(monitor);
    lk_monitor_release(monitor);
    LK_TRY(status);
    monitor = LIST_FIRST(&lk_monitors); /* The wait may have changed the list. */
  }
  return LK_OK;
}

lk_status lk_monitor_final_digests(lk_monitor *monitor, lk_final_slot *slots, bool *was_reported) {
  memset(slots, 0, (size_t)monitor->slots * sizeof *slots);
  if (!monitor->is_finalized) LK_TRY(finalize(monitor));
  if (!monitor->final) return LK_OK;
  if (monitor->state) LK_TRY(fetch_sums(monitor));
  memcpy(slots, monitor->final, (size_t)monitor->slots * sizeof *slots);
  *was_reported = monitor->reported_after > 0;
  return LK_OK;
}

lk_status lk_monitor_forget_steps(lk_monitor *monitor) {
  if (!monitor->state) return LK_OK;
  for (size_t i = 0; i < monitor->count; i++) {
    monitor->replicas[i]->steps = 0;
    monitor->replicas[i]->post_step = 0;
  }
  memset(monitor->given, 0, (size_t)monitor->slots * sizeof *monitor->given);
  monitor->has_stepped = false;
  LK_AUTO lk_tensor *column = NULL;
  size_t first = sizeof(lk_digest_header) + offsetof(lk_slot_digests, post_step);
  lk_layout layout = {{1, {monitor->slots}},
                      {sizeof(lk_slot_digests) / sizeof(uint32_t)},
                      (int64_t)(first / sizeof(uint32_t))};
  LK_TRY(lk_tensor_alias(monitor->state, layout, &column));
  return lk_tensor_fill(column, lk_scalar_integer(0));
}
