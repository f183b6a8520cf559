/* A rank's trail is its latest call and optimizer step. It keeps the trail in the job memory, so that others
 * can say how far it got if it is killed. */
#pragma once

#include "job/call.h"

/* Only the rank itself writes it, or on another host the leader that copies it. It is read after the rank has
 * gone, so it needs no lock, but the rank may have died in the middle of a write. */
typedef struct lk_trail {
  int64_t steps; /* This is the most steps that any of its optimizers has taken. */
  lk_site step_site;
  bool has_call, stepped_since_call;
  /* These are the fields of the latest call's descriptor that a report shows. */
  struct {
    lk_collective_kind kind;
    lk_reduce_op op;
    int peer, device_type;
    lk_dtype dtype;
    lk_shape shape;
    char purpose[96];
    lk_site site;
  } call;
} lk_trail;

void lk_trail_note_call(lk_trail *trail, const lk_descriptor *call);
void lk_trail_note_step(lk_trail *trail, int64_t steps, const lk_site *site);
/* Adds indented lines, each of which begins with a line break. It is safe whatever bytes the trail holds. */
void lk_trail_describe(const lk_trail *trail, lk_text *text);
