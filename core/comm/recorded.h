/* Collectives in a recorded step (device/recording.h). Each replay posts them on the board again. */
#pragma once

#include "comm/collective.h"
#include "device/recording.h"

LK_BEGIN_C

/* NCCL lets a rank replay a collective only if all the others replay it too, from the same recording. A party
 * holds the groups in which a function has made calls on a GPU, so that their ranks can settle on that. */
typedef struct lk_party {
  lk_group **groups;
  size_t count, capacity;
} lk_party;

/* Adds the groups of later calls to the party. NULL ends that. */
void lk_party_watch(lk_party *party);
/* Collective over its groups: each value becomes the least that any rank gave. */
lk_status lk_party_agree(const lk_party *party, uint8_t *values, int count);
void lk_party_clear(lk_party *party);

/* Just before a step is recorded. */
lk_status lk_calls_prepare_recording(void);
/* In a recorded step, before any part that renames a call. */
lk_status lk_recording_watch_calls(void);
/* Before a prompt runs, since what is typed must stay out of any replay. A failure is left to the step. */
void lk_recording_make_way(void);
/* For a part's `repeat`: gives this replay's purpose to the call that was recorded with the other. */
void lk_recorded_call_rename(const char *recorded_purpose, const char *purpose);

/* For collective.c: before a call is connected, and once it has been submitted. */
lk_status lk_recorded_call_admit(lk_work *work);
void lk_recorded_call_add(const lk_work *work, bool asked);

LK_END_C
