/* The inside of a monitor, and what the reducer asks of it. */
#pragma once

#include "autograd/leaf.h"
#include "ddp/monitor.h"
#include "kernels/digest.h"

#include <sys/queue.h>

/* This rank's copy of a parameter. */
typedef struct lk_replica {
  lk_monitor *monitor;
  lk_tensor *tensor;
  int slot;
  uint32_t key;
  lk_storage_stamp stamp; /* when it was last looked at */
  bool is_exempt;
  bool is_dirty, needs_whole_hash; /* as in a claim */
  bool was_ever_stepped;
  bool is_near;            /* it was on the monitor's device at its last step */
  int64_t steps;           /* since the last ballot */
  uint32_t post_step;      /* the part that the host knows, such as the settings */
  uint64_t edits;          /* the steps that found its gradient written since its reduction */
  uint64_t written_before; /* 1 + the monitor's steps when it was last written, or 0 */
  uint64_t written_during; /* the last capture in which it was seen to have been written */
} lk_replica;

struct lk_monitor {
  long references;
  lk_monitor_options options;
  int slots, members;
  int first_hint; /* the slots before it have keys */
  lk_replica **replicas;
  size_t count, capacity;
  uint64_t revision;          /* rises when those change */
  lk_tensor *state;           /* on the device, from an lk_digest_header on. NULL once `final` is complete */
  lk_digest_header *findings; /* a copy of that, during `explain` */

  lk_slot_input *given;  /* by slot, for the coming ballot: facts, buffers and hints */
  lk_slot_input *inputs; /* by slot, and one more */
  /* The pieces of the next launch, and the tensors that they are in. */
  lk_digest_piece *pieces;
  lk_tensor **held;
  size_t piece_count, piece_capacity, held_capacity;

  uint32_t
      next_salt; /* for the digests that follow the coming ballot. The reducer sets it alike on all ranks */
  uint64_t encodings, steps; /* only the first step after each ballot counts */
  uint64_t reported_after;   /* 1 + the casts before the last report, or 0 */
  bool has_stepped;          /* since the last ballot */
  bool scanned_all;          /* of this round's buckets so far */
  bool gradients_are_finite; /* the gradients that the last round averaged are finite */
  bool may_have_alarm;
  int users;         /* steps and captures that need its replicas */
  bool is_abandoned; /* it is to be sealed as soon as it can be */
  bool is_finalized;
  lk_final_slot *final; /* what the host knew when it was sealed, or NULL if it could not hash then */
  LIST_ENTRY(lk_monitor) in_all;
};

LIST_HEAD(lk_monitor_list, lk_monitor);
extern struct lk_monitor_list lk_monitors;

struct lk_stepper {
  long references;
  lk_tensor_list parameters;
  int *groups;
  int group_count;
  bool settings_are_hints;
  uint32_t (*settings)[LK_HINT_SLOTS]; /* by group, after a row for what is no setting */
  uint32_t *sums;                      /* of each of those rows */
  uint32_t hints[LK_HINT_SLOTS];       /* the sum of each column */
  lk_replica **stepping;               /* during a step, by parameter: NULL unless it has a gradient */
  lk_finite_piece *pieces;
};

static inline lk_digest_header *lk_monitor_header(const lk_monitor *monitor) {
  return lk_tensor_data(monitor->state);
}

static inline bool lk_storage_has_stamp(const lk_storage *storage, lk_storage_stamp stamp) {
  lk_storage_stamp own = lk_storage_stamp_of(storage);
  return own.serial == stamp.serial && own.version == stamp.version;
}

static inline lk_replica *lk_replica_of(const lk_tensor *parameter) {
  const lk_leaf *leaf = lk_node_leaf(lk_tensor_node(parameter));
  return leaf ? leaf->slot.replica : NULL;
}

/* monitor.c */

void lk_replica_note_write(lk_replica *replica);
bool lk_replica_was_written(const lk_replica *replica);
/* Excuses it if it has been written since it was last looked at. */
void lk_replica_notice_write(lk_replica *replica);
void lk_monitor_notice_writes(lk_monitor *monitor);
/* Drops the loose parameters that nothing else holds. */
void lk_monitor_prune(lk_monitor *monitor);
void lk_monitor_drop_replicas(lk_monitor *monitor);

/* Has the next launch hash a tensor. One on another device is hashed at once, and added to `*apart`. */
lk_status lk_monitor_add_piece(lk_monitor *monitor, lk_tensor *tensor, int slot, bool whole, uint32_t *apart);
lk_status lk_monitor_launch_pieces(lk_monitor *monitor, bool is_post_step);
void lk_monitor_clear_pieces(lk_monitor *monitor);

/* monitor_ballot.c */

/* The cells that it needs in the ballot. */
int64_t lk_monitor_code_length(const lk_monitor *monitor);
/* Looks at this rank's own gradients, to be able to say on which rank a NaN arose. */
lk_status lk_monitor_scan_gradients(lk_monitor *monitor, lk_tensor *gradients, bool is_first);
/* After a plain average of gradients that were all screened: spares the step from reading them again. */
void lk_monitor_mark_finite(lk_monitor *monitor);
lk_status lk_monitor_encode(lk_monitor *monitor, lk_tensor *code, bool has_no_data);
/* The host's part of that: it fills `claims`, and starts afresh. */
lk_status lk_monitor_fill_inputs(lk_monitor *monitor, bool adds_pieces);
/* Once the cells have been averaged. */
lk_status lk_monitor_compare(lk_monitor *monitor, lk_tensor *code, bool raises_alarm);
/* Waits for the device, and fails if it has found anything. */
lk_status lk_monitor_report(lk_monitor *monitor, bool together, bool is_late);
/* The same for all that may have raised this device's alarm. */
lk_status lk_monitors_report_alarm(const lk_device *device);
/* Clears the findings, for a round that has failed for another reason. */
lk_status lk_monitor_clear_findings(lk_monitor *monitor);

/* monitor_final.c */

/* For a monitor whose reducer has gone: hashes the parameters for the last time, and lets go of them. It
 * never waits, and is put off if it would have to. */
void lk_monitor_finalize(lk_monitor *monitor);
/* Forgets the steps since the last ballot, for ranks that are about to be made equal in some other way. */
lk_status lk_monitor_forget_steps(lk_monitor *monitor);
/* Between these two it is neither sealed nor freed. */
void lk_monitor_pin(lk_monitor *monitor);
void lk_monitor_unpin(lk_monitor *monitor);

/* monitor_step.c */

/* The host's part of a step's end, for the replicas in `stepping` that are the monitor's. */
lk_status lk_stepper_note(lk_stepper *stepper, lk_replica *const *stepping, lk_monitor *monitor,
                          bool adds_pieces);

/* monitor_recorded.c. These need an active capture. */

/* Before the claims are made. Each launch copies `*host` to `*device`. */
lk_status lk_monitor_record_encode(lk_monitor *monitor, lk_slot_input **host, const void **device);
lk_status lk_stepper_record(lk_stepper *stepper, lk_monitor *monitor);

/* ballot.c */

/* From now on, a wait that meets the alarm asks the reducers and the monitors what raised it. */
void lk_handle_device_alarms(void);
