#include "comm/job.h"

#include <pthread.h>
#include <string.h>

enum { WORDS = sizeof(lk_facts) / sizeof(uint64_t) };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static lk_facts own;
static uint64_t published[WORDS];

lk_facts *lk_activity_edit(void) {
  pthread_mutex_lock(&lock);
  return &own;
}

void lk_activity_write(lk_activity *activity, const lk_facts *facts) {
  uint64_t words[WORDS];
  memcpy(words, facts, sizeof words);
  atomic_fetch_add(&activity->version, 1);
  for (int i = 0; i < WORDS; i++) atomic_store_explicit(&activity->facts[i], words[i], memory_order_release);
  atomic_fetch_add(&activity->version, 1);
}

void lk_activity_publish(void) {
  static const lk_activity *last_place; /* it changes when ranks that no launcher joins have met */
  lk_activity *place = &lk_job()->ranks[lk_job_rank()].activity;
  if (place != last_place || memcmp(published, (const char *)&own, sizeof published) != 0) {
    last_place = place;
    memcpy(published, &own, sizeof published);
    lk_activity_write(place, &own);
  }
  pthread_mutex_unlock(&lock);
}

/* It never waits for a writer, who may have been killed. */
void lk_activity_read(const lk_activity *activity, uint64_t *version, lk_facts *facts) {
  uint64_t seen = atomic_load(&activity->version), words[WORDS];
  if (seen == *version || seen % 2 == 1) return;
  for (int i = 0; i < WORDS; i++) words[i] = atomic_load_explicit(&activity->facts[i], memory_order_acquire);
  if (atomic_load(&activity->version) != seen) return;
  *version = seen;
  memcpy(facts, words, sizeof words);
}
