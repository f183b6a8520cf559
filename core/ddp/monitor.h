/* A monitor notices when the ranks' copies of a parameter, its replicas, come to differ.
 *
 * Each thing that it compares has a slot. A slot has two digests: `left`, of the value that an optimizer's
 * step left, with the step's settings; and `now`, of the value at a reduction. They travel in the reducer's
 * ballot and are judged on the device, so comparing costs no collective and no wait. A digest covers a window
 * of the tensor that moves at each reduction, or all of it if some rank has written it outside a step.
 *
 * A slot is at fault if either digest differs, unless it is excused. Writing it since the last step excuses
 * it, because correct scripts do that: a sharpness-aware step moves each rank's weights apart and back, so
 * that only `now` differs, and hand-written ZeRO steps them apart and broadcasts them, so that only `left`
 * does. An excused slot is at fault only if both differ. */
#pragma once

#include "comm/collective.h"

LK_BEGIN_C

typedef struct lk_monitor lk_monitor;

/* The slots, in order. A fact is a number of the embedder's. A loose parameter is one that is stepped but
 * belongs to no wrapper. A hint is a kind of setting, which is never at fault, but may explain a fault. */
enum { LK_FACT_SLOTS = 4, LK_LOOSE_SLOTS = 12, LK_HINT_SLOTS = 12 };
enum { LK_FIRST_LOOSE_SLOT = LK_FACT_SLOTS, LK_FIRST_BUFFER_SLOT = LK_FIRST_LOOSE_SLOT + LK_LOOSE_SLOTS };
/* The buffers' are followed by the hints', and then by one for each of the wrapper's parameters. */

typedef struct lk_monitor_options {
  lk_group *group;
  lk_device *device;
  int buffer_slots;
  bool compares_parameters;
  bool
      refuses_nonfinite; /* a step on a gradient that holds a NaN or an infinity changes nothing, and fails */
  int64_t id;            /* the embedder's name for it, which is not 0 */
  /* Sets the thread's message from the findings. It may make collectives if `together`. */
  lk_status (*explain)(int64_t id, bool together, bool is_late);
} lk_monitor_options;

/* Every rank gives the same parameters, with equal values. They may be frozen, and there may be none. */
lk_status lk_monitor_new(const lk_tensor_list *parameters, const lk_monitor_options *options,
                         lk_monitor **out);
void lk_monitor_release(lk_monitor *monitor);

/* Ranks compare a slot only if the keys of what they have put in it are equal. */
lk_status lk_monitor_adopt(lk_monitor *monitor, lk_tensor *loose_parameter, int slot, uint32_t key);
/* For a parameter that is meant to differ. It does nothing unless the monitor has it. */
void lk_monitor_exempt(lk_monitor *monitor, const lk_tensor *parameter);
/* These two hold for the coming ballot. A buffer is at fault only if some rank insists on it. */
void lk_monitor_set_fact(lk_monitor *monitor, int slot, uint32_t key, uint32_t value);
lk_status lk_monitor_add_buffer(lk_monitor *monitor, lk_tensor *buffer, int slot, uint32_t key,
                                bool is_strict);
/* A difference has been reported, so it is not to be reported again at exit. */
void lk_monitor_note_reported(lk_monitor *monitor);

/* A hash of every byte. It waits for the device, but copies nothing from it. */
lk_status lk_tensor_digest(lk_tensor *tensor, uint32_t *out);

/* Findings */

typedef struct lk_slot_finding {
  bool is_fault, current_differs, post_step_differs;
  uint32_t current, post_step; /* this rank's, in the last ballot */
} lk_slot_finding;

typedef struct lk_member_finding {
  uint32_t total;  /* a short digest of all that it holds, or 0 if it had run out of data */
  uint32_t streak; /* the reductions in a row in which its own gradients were seen not to be finite */
} lk_member_finding;

int lk_monitor_slot_count(const lk_monitor *monitor);
/* For the slot of one of the wrapper's parameters, on this rank. */
bool lk_monitor_is_dirty(const lk_monitor *monitor, int slot);
/* Whether this rank has written the slot's parameter outside a step, lately enough to be the cause of a
 * fault. */
bool lk_monitor_was_written(const lk_monitor *monitor, int slot);
/* These three are for `explain`. The first gives the slot whose gradient stopped a step, or -1. */
int lk_monitor_refused_slot(const lk_monitor *monitor);
lk_slot_finding lk_monitor_slot_finding(const lk_monitor *monitor, int slot);
lk_member_finding lk_monitor_member_finding(const lk_monitor *monitor, int member);

/* The end */

typedef struct lk_final_slot {
  bool is_present, has_post_step, is_dirty;
  bool was_ever_stepped, was_written;
  bool is_doubtful; /* it differed in the last ballot, or has had gradients that nothing reduced */
  uint32_t key, whole, post_step;
} lk_final_slot;

/* Ends its work, and fills an entry for each slot. `was_reported` says that a difference which has been
 * reported may still be there. */
lk_status lk_monitor_final_digests(lk_monitor *monitor, lk_final_slot *slots, bool *was_reported);

/* Steps */

/* Stands for an optimizer, whose parameters may belong to any monitors. */
typedef struct lk_stepper lk_stepper;

/* `groups` has the group of each parameter, from 0. The settings of an optimizer whose updates need not
 * follow from them are only hints. */
lk_status lk_stepper_new(const lk_tensor_list *parameters, const int *groups, int group_count,
                         bool settings_are_hints, lk_stepper **out);
void lk_stepper_release(lk_stepper *stepper);
/* `group` is -1 for what bears on the step but is no setting of the optimizer's, and so is only a hint. */
void lk_stepper_set(lk_stepper *stepper, int group, int hint, uint32_t digest);

typedef struct lk_unmonitored {
  int64_t elements; /* of the parameters that have a gradient from backward, and that no monitor has */
  int64_t monitor;  /* the id of one that has another of the parameters, or followed that backward; or 0 */
} lk_unmonitored;

lk_unmonitored lk_stepper_find_unmonitored(const lk_stepper *stepper);
bool lk_parameter_is_unmonitored(const lk_tensor *parameter);
/* Marks as reduced the gradients that the script may have averaged by hand: it has written them since
 * backward, and put as many elements through collectives. If it has not, the monitor finds that out. */
void lk_accept_hand_averaged(const lk_tensor_list *parameters);
const lk_tensor_list *lk_stepper_parameters(const lk_stepper *stepper);

/* Around the update. The first fails on a gradient that is not finite; a GPU raises its alarm instead. */
lk_status lk_stepper_begin(lk_stepper *stepper);
lk_status lk_stepper_end(lk_stepper *stepper);

LK_END_C
