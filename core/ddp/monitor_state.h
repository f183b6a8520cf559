/* The inside of a monitor, and what the reducer asks of it. ddp/monitor.h defines the terms. */
#pragma once

#include "autograd/leaf.h"
#include "ddp/monitor.h"
#include "kernels/digest.h"

#include <sys/queue.h>

/* A replica is this rank's copy of a parameter. */
typedef struct lk_replica {
  lk_monitor *monitor;
  lk_tensor *tensor;
  int slot;
  uint32_t key;
  lk_storage_stamp stamp; /* The storage had this stamp when it was last examined. */
  bool is_exempt;
  bool is_dirty, needs_whole_hash; /* See LK_INPUT_DIRTY and LK_INPUT_HASH_WHOLE. */
  bool was_ever_stepped;
  bool is_near;            /* It was on the monitor's device at its last step. */
  int64_t steps;           /* It has been stepped this often since the last reduction. */
  uint32_t post_step;      /* The host adds this part of the digest, such as the settings. */
  uint64_t edits;          /* This many steps found its gradient written after its reduction. */
  uint64_t written_before; /* It was last written before this step of the monitor's, or 0 if never. */
  uint64_t written_during; /* This is the last capture during which it was written. */
} lk_replica;

struct lk_monitor {
  long references;
  lk_monitor_options options;
  int slots, members;
  int first_hint; /* The slots before this one have keys. */
  lk_replica **replicas;
  size_t count, capacity;
  uint64_t revision;          /* It rises whenever the set of replicas changes. */
  lk_tensor *state;           /* It is on the device, and NULL once `final` is complete. */
  lk_digest_header *findings; /* During `explain`, this is a copy of `state` on the host. */

  lk_slot_input *given;  /* These are the facts, buffers and hints for the coming reduction. */
  lk_slot_input *inputs; /* The encoding kernel takes one for each slot, and one for the salt. */
  /* The next launch hashes these pieces, which lie in the tensors that are held. */
  lk_digest_piece *pieces;
  lk_tensor **held;
  size_t piece_count, piece_capacity, held_capacity;

  uint32_t next_salt;        /* It salts the digests after the coming reduction, equally on all ranks. */
  uint64_t encodings, steps; /* Only the first step after each reduction counts. */
  uint64_t reported_after;   /* This is 1 + `encodings` at the last report, or 0. */
  bool has_stepped;          /* An optimizer has stepped since the last reduction. */
  bool scanned_all;          /* Every bucket of this reduction so far has been scanned. */
  bool gradients_are_finite; /* The last reduction is known to have left only finite gradients. */
  bool may_have_alarm;
  int users;         /* This many steps and captures have pinned the monitor. */
  bool is_abandoned; /* The monitor is to be finalized as soon as it can be. */
  bool is_finalized;
  lk_final_slot *final; /* These are the last digests, or NULL if hashing failed. */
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
  uint32_t (*settings)[LK_HINT_SLOTS]; /* Row 0 is for hints that belong to no group. */
  uint32_t *sums;                      /* These are the sums of the rows. */
  uint32_t hints[LK_HINT_SLOTS];       /* These are the sums of the columns. */
  lk_replica **stepping; /* During a step, an entry is NULL unless its parameter has a gradient. */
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
/* Marks the replica as dirty if it has been written since it was last examined. */
void lk_replica_notice_write(lk_replica *replica);
void lk_monitor_notice_writes(lk_monitor *monitor);
/* Drops the loose parameters that nothing else holds. */
void lk_monitor_prune(lk_monitor *monitor);
void lk_monitor_drop_replicas(lk_monitor *monitor);

/* Adds a tensor to the next launch. A tensor on another device is hashed at once, and its digest is added to
 * `*apart`. */
lk_status lk_monitor_add_piece(lk_monitor *monitor, lk_tensor *tensor, int slot, bool whole, uint32_t *apart);
lk_status lk_monitor_launch_pieces(lk_monitor *monitor, bool is_post_step);
void lk_monitor_clear_pieces(lk_monitor *monitor);

/* monitor_reduction.c */

/* Returns how many elements of the last bucket's tail the monitor needs. */
int64_t lk_monitor_code_length(const lk_monitor *monitor);
/* This rank's own gradients are scanned before they are averaged, so that a report can say on which rank a
 * NaN arose. Returns the flag that the caller's scan of a bucket must set, or NULL if none is wanted.
 * `margin` is as in lk_finite_piece. */
uint32_t *lk_monitor_begin_scan(lk_monitor *monitor, const lk_tensor *gradients, bool is_first,
                                int16_t *margin);
/* Is called after a plain average. If every rank's scans found nothing, the step need not read the gradients
 * again. */
void lk_monitor_mark_finite(lk_monitor *monitor);
lk_status lk_monitor_encode(lk_monitor *monitor, lk_tensor *code, bool has_no_data);
/* Fills `inputs` for the encoding kernel, and resets what the host has noted since the last reduction. */
lk_status lk_monitor_fill_inputs(lk_monitor *monitor, bool adds_pieces);
/* Compares the ranks' digests, once `code` has been averaged. */
lk_status lk_monitor_compare(lk_monitor *monitor, lk_tensor *code, bool raises_alarm);
/* Waits for the device, and fails if it has found anything. */
lk_status lk_monitor_report(lk_monitor *monitor, bool together, bool is_late);
/* Does the same for every monitor that may have raised this device's alarm. */
lk_status lk_monitors_report_alarm(const lk_device *device);
/* Clears the findings, as when the reduction has failed for another reason. */
lk_status lk_monitor_clear_findings(lk_monitor *monitor);

/* monitor_final.c */

/* Hashes the parameters for the last time and releases them, once the monitor's reducer has gone. It never
 * waits, and is put off if it would have to. */
void lk_monitor_finalize(lk_monitor *monitor);
/* Finalizes the abandoned monitors, and frees what they keep on a GPU. Unlike the last function, it may wait.
 */
lk_status lk_monitors_finish_abandoned(void);
/* Forgets the steps since the last reduction, on ranks that are about to be made equal in some other way. */
lk_status lk_monitor_forget_steps(lk_monitor *monitor);
/* Between these two calls the monitor is neither finalized nor freed. */
void lk_monitor_pin(lk_monitor *monitor);
void lk_monitor_unpin(lk_monitor *monitor);

/* monitor_inputs.c */

/* Notes the end of a step, for those of the monitor's replicas that are in `stepping`. */
lk_status lk_stepper_note(lk_stepper *stepper, lk_replica *const *stepping, lk_monitor *monitor,
                          bool adds_pieces);

/* monitor_capture.c. These may be called only during a capture. */

/* This must be called before the inputs are filled. Each replay copies `*host` to `*device`. */
lk_status lk_monitor_capture_encode(lk_monitor *monitor, lk_slot_input **host, const void **device);
lk_status lk_stepper_capture(lk_stepper *stepper, lk_monitor *monitor);
