/* What a rank leaves in the job's memory as it goes, so that others can say how far it got if it is killed.
 */
#pragma once

#include "base/text.h"
#include "comm/collective.h"

struct lk_descriptor;

/* Only the rank itself writes it, or on another host the thread that mirrors it. It is read once the rank has
 * gone, so it needs no lock, but it may have been cut off in the middle of a write. */
typedef struct lk_trail {
  int64_t steps; /* the most that any of its optimizers has taken */
  lk_site step_site;
  bool has_call, stepped_since_call;
  struct {
    lk_collective_kind kind;
    lk_reduce_op op;
    int peer, device_type;
    lk_dtype dtype;
    lk_shape shape;
    char purpose[96];
    lk_site site;
  } call; /* the latest that it started: what a report shows of its descriptor */
} lk_trail;

void lk_trail_note_call(lk_trail *trail, const struct lk_descriptor *call);
void lk_trail_note_step(lk_trail *trail, int64_t steps, const lk_site *site);
/* The same for this rank's own trail, of which other hosts keep a copy. */
void lk_job_note_step(int64_t steps, const lk_site *site);
/* Adds indented lines, each of which begins with a line break. Any bytes are safe to describe. */
void lk_trail_describe(const lk_trail *trail, lk_text *text);
