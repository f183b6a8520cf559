#include "device/garbage.h"

#include "base/embedder.h"
#include "device/device.h"

enum {
  /* A small model is a sixth faster if its garbage does not push it out of the cache. */
  EAGER_HEADROOM = 1 << 20,
  PATIENT_HEADROOM = 4 << 20,
};

static size_t least_headroom = EAGER_HEADROOM;

void lk_memory_note_collector_heap(size_t bytes) {
  least_headroom = LK_MIN(LK_MAX(bytes, EAGER_HEADROOM), PATIENT_HEADROOM);
}

void lk_garbage_collect(bool full) {
  const lk_embedder *embedder = lk_embedder_get();
  if (embedder->collect) embedder->collect(full);
}

/* Most dead tensors are young, so a cheap collection usually makes room. The mark then follows what is really
 * reachable: it rises at once and sinks slowly, so that a step's trough does not cost a full collection at
 * its peak. */
static void collect_for(lk_live_bytes *live, size_t bytes) {
  lk_garbage_collect(false);
  size_t need = live->now + bytes;
  if (need + least_headroom / 4 > live->watermark) {
    lk_garbage_collect(true);
    need = live->now + bytes;
  } else {
    need = LK_MIN(need, live->recent_need); /* it may count old garbage, which must not raise the mark */
  }
  if (need < live->recent_need) need = live->recent_need - (live->recent_need - need) / 32;
  live->recent_need = need;
  live->watermark = need + LK_MAX(need / 10, least_headroom);
}

/* Returns what would have been live at the trough, had this collection come before it. */
static size_t collect_from_trough(lk_live_bytes *live, bool full) {
  size_t before = live->now;
  lk_garbage_collect(full);
  return live->trough -= LK_MIN(live->trough, before - live->now);
}

/* Far below the mark, garbage could still take the room that a step's largest tensors will need, and leave it
 * in pieces between live ones. So young garbage is also collected whenever the live bytes have risen a
 * little. A rise after a deep fall is a new step, which should start from the same floor as the last did. If
 * it does not, the last has left old garbage. */
static void collect_on_rise(lk_live_bytes *live, size_t rise) {
  bool is_new_step = live->trough + 4 * rise < live->crest;
  size_t trough = collect_from_trough(live, false);
  if (!is_new_step) return;
  if (trough > live->floor + rise / 2)
    live->floor = collect_from_trough(live, true);
  else
    live->floor = LK_MIN(trough, live->floor);
  live->crest = 0;
}

void lk_garbage_collect_if_due(lk_live_bytes *live, size_t bytes) {
  size_t rise = LK_MAX(live->recent_need / 16, PATIENT_HEADROOM);
  live->trough = LK_MIN(live->trough, live->now);
  live->crest = LK_MAX(live->crest, live->now);
  bool has_risen = live->now + bytes - live->trough > rise;
  if (has_risen) collect_on_rise(live, rise);
  bool passes_mark = live->now + bytes > LK_MAX(live->watermark, least_headroom);
  if (passes_mark) collect_for(live, bytes);
  if (has_risen || passes_mark) live->trough = live->now + bytes;
}

void lk_garbage_forget_need(lk_live_bytes *live) { live->watermark = live->recent_need = live->now; }
