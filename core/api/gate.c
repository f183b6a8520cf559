/* The way into the runtime: its lock, its start, and releases that come from other threads. */
#include "api/api.h"

#include "runtime.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>

typedef struct queued_release {
  void (*destroy)(void *object);
  void *object;
  struct queued_release *next;
} queued_release;

/* It is recursive because callbacks call the API. It guards the three variables after it. */
static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static pthread_t last_user;
static bool has_started;
static int depth;

static _Atomic(queued_release *) queue;

static void free_queued(void) {
  for (queued_release *release = atomic_exchange(&queue, NULL), *next; release; release = next) {
    next = release->next;
    release->destroy(release->object);
    free(release);
  }
}

lk_status lk_gate_enter(void) {
  pthread_mutex_lock(&lock);
  last_user = pthread_self();
  depth++;
  if (!has_started) LK_TRY(lk_init());
  has_started = true;
  if (depth == 1 && atomic_load_explicit(&queue, memory_order_relaxed)) free_queued();
  return LK_OK;
}

void lk_gate_leave(const lk_status *entered) {
  (void)entered;
  depth--;
  pthread_mutex_unlock(&lock);
}

/* A free lock is not enough. Lua uses the runtime without it, and a finalizer should not call a GPU's driver.
 */
static bool try_to_destroy(void (*destroy)(void *object), void *object) {
  if (pthread_mutex_trylock(&lock) != 0) return false;
  bool is_user = has_started && pthread_equal(last_user, pthread_self());
  if (is_user) destroy(object);
  pthread_mutex_unlock(&lock);
  return is_user;
}

void lk_gate_release(void (*destroy)(void *object), void *object) {
  if (!object || try_to_destroy(destroy, object)) return;
  queued_release *release = malloc(sizeof *release);
  if (!release) return; /* with no memory and no way to report that, a leak is the safe outcome */
  *release = (queued_release){destroy, object, atomic_load(&queue)};
  while (!atomic_compare_exchange_weak(&queue, &release->next, release)) continue;
}

lk_api_status lk_api_init(void) {
  LK_ENTER();
  return LK_OK;
}

const char *lk_api_version(void) { return lk_version(); }

LK_ASSERT_SAME(ERROR_ARGUMENT);
LK_ASSERT_SAME(ERROR_MEMORY);
LK_ASSERT_SAME(ERROR_DEVICE);
LK_ASSERT_SAME(ERROR_AUTOGRAD);
LK_ASSERT_SAME(ERROR_COMM);
LK_ASSERT_SAME(ERROR_IO);

lk_status lk_import_status(lk_api_status status) {
  return status >= LK_API_OK && status <= LK_API_ERROR_IO ? (lk_status)status : LK_ERROR_ARGUMENT;
}

const char *lk_api_error_message(void) { return lk_error_message(); }

void lk_api_error_set(const char *format, ...) {
  if (!format) return;
  char text[LK_ERROR_CAPACITY];
  va_list values;
  va_start(values, format);
  vsnprintf(text, sizeof text, format, values);
  va_end(values);
  lk_error_set("%s", text);
}
