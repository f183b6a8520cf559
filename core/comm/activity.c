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

void lk_activity_publish(void) {
  if (memcmp(published, (const char *)&own, sizeof published) != 0) {
    memcpy(published, &own, sizeof published);
    lk_activity *activity = &lk_job()->ranks[lk_job_rank()].activity;
    atomic_fetch_add(&activity->version, 1);
    for (int i = 0; i < WORDS; i++)
      atomic_store_explicit(&activity->facts[i], published[i], memory_order_release);
    atomic_fetch_add(&activity->version, 1);
  }
  pthread_mutex_unlock(&lock);
}

static void normalise(bool *flags, int count) {
  for (int i = 0; i < count; i++) flags[i] = ((unsigned char *)flags)[i] != 0;
}

/* It never waits for a writer, who may have been killed. */
void lk_activity_read(const lk_activity *activity, uint64_t *version, lk_facts *facts) {
  uint64_t seen = atomic_load(&activity->version), words[WORDS];
  if (seen == *version || seen % 2 == 1) return;
  for (int i = 0; i < WORDS; i++) words[i] = atomic_load_explicit(&activity->facts[i], memory_order_acquire);
  if (atomic_load(&activity->version) != seen) return;
  *version = seen;
  memcpy(facts, words, sizeof words);
  /* They may have come from another host. */
  facts->wait.call[sizeof facts->wait.call - 1] = facts->place[sizeof facts->place - 1] = '\0';
  normalise(facts->wait.awaited, LK_MAX_RANKS);
  normalise(facts->wait.needs, LK_MAX_RANKS);
  normalise(&facts->wait.all_arrived, 1);
  normalise(&facts->excused, 1);
  for (int i = 0; i < LK_RECENT_CALLS; i++) facts->recent[i][sizeof facts->recent[i] - 1] = '\0';
}
