#include "job/blame.h"
#include "base/macros.h"
#include "base/status.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

enum { REMEMBERED = 8 }; /* Several calls may fail before the script hears of the first. */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
  int rank;
  char headline[256];
} blames[REMEMBERED];
static unsigned blame_count;
static int waiting_blame = -1;

void lk_job_blame(int rank) { waiting_blame = rank; }

void lk_blame_current_error(int rank) {
  const char *message = lk_error_message();
  pthread_mutex_lock(&lock);
  unsigned slot = blame_count++ % REMEMBERED;
  blames[slot].rank = rank;
  snprintf(blames[slot].headline, sizeof blames[slot].headline, "%.*s", (int)strcspn(message, "\n"), message);
  pthread_mutex_unlock(&lock);
}

void lk_blame_note_raise(void) {
  if (waiting_blame >= 0) lk_blame_current_error(waiting_blame);
  waiting_blame = -1;
}

int lk_blame_find(const char *report) {
  int rank = -1;
  pthread_mutex_lock(&lock);
  for (unsigned age = 1; age <= LK_MIN(blame_count, REMEMBERED) && rank < 0; age++) {
    unsigned slot = (blame_count - age) % REMEMBERED;
    if (blames[slot].headline[0] && strstr(report, blames[slot].headline)) rank = blames[slot].rank;
  }
  pthread_mutex_unlock(&lock);
  return rank;
}
