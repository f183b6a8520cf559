/* Collectives in a captured step (capture/capture.h). Each replay posts them on the board again. comm/
 * calls this file only through the observer. */
#pragma once

#include "capture/capture.h"
#include "comm/collective.h"

LK_BEGIN_C

/* NCCL lets a rank replay a collective only if all the others replay it too, from the same capture. A party
 * holds the groups in which a function has made calls on a GPU, so that their ranks can agree on whether to
 * replay. */
typedef struct lk_party {
  lk_group **groups;
  size_t count, capacity;
} lk_party;

/* Adds the groups of later calls to the party, until this is called with NULL. */
void lk_party_watch(lk_party *party);
/* Replaces each value with the least that any rank gave. This is a collective in each of the party's
 * groups. */
lk_status lk_party_agree(const lk_party *party, uint8_t *values, int count);
void lk_party_clear(lk_party *party);

/* Call this just before a step is captured. */
lk_status lk_calls_prepare_capture(void);
/* Call this in a captured step, before adding any replay hook that renames a call. */
lk_status lk_capture_watch_calls(void);
/* Call this before a prompt runs, since typed lines must stay out of any replay. The step reports any
 * failure. */
void lk_capture_make_way(void);
/* Gives a new purpose, in this replay, to the group's call that was captured with `captured_purpose`. Call it
 * from a replay hook's `repeat`. */
void lk_captured_call_rename(const lk_group *group, const char *captured_purpose, const char *purpose);

/* These are members of the observer. The first runs before a call is connected, and the second once it has
 * been submitted. */
lk_status lk_captured_call_admit(lk_work *work);
void lk_captured_call_add(const lk_work *work, bool asked);

LK_END_C
