#include "base/embedder.h"

#include <pthread.h>

static lk_embedder current;
/* Other threads hold this for reading while they run a callback, so that they do not wait for each other. */
static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;

const lk_embedder *lk_embedder_get(void) { return &current; }

void lk_embedder_set(const lk_embedder *embedder) {
  pthread_rwlock_wrlock(&lock);
  current = *embedder;
  pthread_rwlock_unlock(&lock);
}

void lk_embedder_find_script(lk_text *place) {
  pthread_rwlock_rdlock(&lock);
  if (current.find_script) current.find_script(place);
  pthread_rwlock_unlock(&lock);
}

void lk_embedder_interrupt(void) {
  pthread_rwlock_rdlock(&lock);
  if (current.interrupt) current.interrupt();
  pthread_rwlock_unlock(&lock);
}
