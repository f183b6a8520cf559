/* A signal makes the script's thread set a hook on itself, which is all that Lua allows in a handler. The
 * hook fires at the next instruction, call or return. If several more signals find that it has not, that Lua
 * thread is inside one C call, and its stack is still enough to read. Either the call resumed a coroutine,
 * which is hooked in turn, or it is simply long. */
#include "interrupt.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

enum { INTERRUPT_SIGNAL = SIGURG }; /* ignored by default, so a late one is harmless */
enum { MOST_THREADS = 200, SIGNALS_TO_BE_STILL = 3 };
enum { EVERY_EVENT = LUA_MASKCALL | LUA_MASKRET | LUA_MASKCOUNT };
static const double signal_seconds = 2e-3;

static pthread_t script_thread;
static _Atomic(bind_visitor *) wanted;
static atomic_bool visited, handling;

/* The rest belongs to the script's thread and its signal handler. */
static lua_State *threads[MOST_THREADS];
static struct {
  lua_Hook hook;
  int mask, count;
} displaced[MOST_THREADS];
static lua_Alloc allocator;
static volatile sig_atomic_t hooked_count, signals_unanswered, busy;

/* Lua may be moving a stack whenever it allocates. This stands in only while a hook is set. */
static void *allocate_busily(void *data, void *block, size_t old_size, size_t new_size) {
  busy++;
  block = allocator(data, block, old_size, new_size);
  busy--;
  return block;
}

static void watch_allocator(bool watch) {
  void *data = NULL;
  lua_Alloc current = lua_getallocf(threads[0], &data);
  if (current != allocate_busily) allocator = current;
  lua_setallocf(threads[0], watch ? allocate_busily : allocator, data);
}

static void visit(int thread_count, bool at_safe_point) {
  bind_visitor *visitor = atomic_exchange(&wanted, NULL);
  if (!visitor) return;
  visitor(&(bind_visit){threads, thread_count, at_safe_point});
  atomic_store(&visited, true);
}

static void on_hook(lua_State *L, lua_Debug *event) {
  (void)event;
  busy++;
  int level = 0;
  while (level < hooked_count && threads[level] != L) level++;
  bool ours = level < hooked_count; /* or else it inherited the hook from the thread that made it */
  if (ours) {
    lua_sethook(L, displaced[level].hook, displaced[level].mask, displaced[level].count);
    hooked_count = level;
    signals_unanswered = 0;
    if (level == 0) watch_allocator(false);
    visit(level + 1, true);
  } else {
    lua_sethook(L, NULL, 0, 0);
  }
  busy--;
}

static void set_hook(int level) {
  lua_State *L = threads[level];
  if (lua_gethook(L) != on_hook) {
    displaced[level].hook = lua_gethook(L);
    displaced[level].mask = lua_gethookmask(L);
    displaced[level].count = lua_gethookcount(L);
    signals_unanswered = 0;
  }
  lua_sethook(L, on_hook, EVERY_EVENT, 1);
}

static bool is_active_and_new(lua_State *L) {
  for (int level = 0; level < hooked_count; level++) {
    if (threads[level] == L) return false;
  }
  lua_Debug frame;
  return L && lua_status(L) == LUA_OK && lua_getstack(L, 0, &frame);
}

/* coroutine.resume has it as an argument, and coroutine.wrap's function as an upvalue. */
static lua_State *resumed_by(lua_State *L) {
  lua_Debug frame;
  if (!lua_getstack(L, 0, &frame) || !lua_getinfo(L, "Su", &frame) || frame.what[0] != 'C') return NULL;
  lua_State *other = lua_tothread(L, frame.nups > 0 ? lua_upvalueindex(1) : 1);
  return is_active_and_new(other) ? other : NULL;
}

/* How Lua's private record of a call begins, in every release of 5.4. */
typedef struct call_record {
  uintptr_t function, top;
  const struct call_record *previous;
} call_record;

/* Later releases turn a stack's pointers into offsets before it calls the allocator, and back afterwards.
 * On a deep stack that takes long enough to pass for a C call, and its API has no way to tell. */
static bool is_any_stack_moving(void) {
  enum { LARGEST_OFFSET = (LUAI_MAXSTACK + 1000) * 16 };
  for (int level = 0; level < hooked_count; level++) {
    lua_Debug frame;
    if (!lua_getstack(threads[level], 0, &frame)) continue;
    for (const call_record *call = (const void *)frame.i_ci; call; call = call->previous) {
      if (call->function <= LARGEST_OFFSET) return true;
    }
  }
  return false;
}

static void descend(void) {
  if (hooked_count == 0) {
    watch_allocator(true);
    hooked_count = 1;
  }
  set_hook(hooked_count - 1);
  /* Hooks are off in a finalizer, so silence there proves nothing. */
  if (++signals_unanswered <= SIGNALS_TO_BE_STILL || lua_gc(threads[0], LUA_GCISRUNNING) < 0) return;
  if (is_any_stack_moving()) return;
  lua_State *inner = resumed_by(threads[hooked_count - 1]);
  if (inner && hooked_count < MOST_THREADS) {
    threads[hooked_count] = inner;
    set_hook(hooked_count++);
  } else {
    visit(hooked_count, false);
  }
}

static void on_signal(int number) {
  (void)number;
  int error = errno;
  atomic_store(&handling, true);
  if (!busy && threads[0] && atomic_load(&wanted) && pthread_equal(pthread_self(), script_thread)) descend();
  atomic_store(&handling, false);
  errno = error;
}

void bind_allow_interrupts(lua_State *main) {
  if (!main) signal(INTERRUPT_SIGNAL, SIG_DFL);
  if (!main && hooked_count > 0) {
    lua_sethook(threads[0], NULL, 0, 0);
    watch_allocator(false);
  }
  hooked_count = 0;
  threads[0] = main;
  script_thread = pthread_self();
  if (main)
    sigaction(INTERRUPT_SIGNAL, &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_RESTART}, NULL);
}

/* Setting a hook takes as long as the stack is deep, so signals at a fixed rate could starve the script. */
static void let_script_run(void) {
  for (bool was_handling = true; was_handling;) {
    was_handling = atomic_load(&handling);
    lk_clock_sleep(signal_seconds);
    was_handling = was_handling || atomic_load(&handling);
  }
}

static bool interrupt(bind_visitor *visitor, double seconds) {
  atomic_store(&visited, false);
  atomic_store(&wanted, visitor);
  for (double deadline = lk_clock_now() + seconds; !atomic_load(&visited); let_script_run()) {
    if (lk_clock_now() > deadline && atomic_exchange(&wanted, NULL)) return false;
    if (atomic_load(&wanted)) pthread_kill(script_thread, INTERRUPT_SIGNAL);
  }
  return true;
}

bool bind_interrupt(bind_visitor *visitor, double seconds) {
  static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&one_at_a_time);
  bool has_run = interrupt(visitor, seconds);
  pthread_mutex_unlock(&one_at_a_time);
  return has_run;
}
