/* This file has the signal, its handler, and the hook that the handler sets. interrupt.h gives the rules. */
#include "bind/interrupt.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>

enum { INTERRUPT_SIGNAL = SIGURG }; /* It is ignored by default, so a late one is harmless. */
static const double signal_seconds = 2e-3;

_Atomic(const bind_thread_chain *) bind_running_threads;
_Atomic bind_search bind_search_state;
atomic_bool bind_is_in_long_call;

static pthread_t script_thread;
static lk_text *place_wanted;
static atomic_bool is_handling, is_restoring;

static bool advance_search(bind_search from, bind_search to) {
  return atomic_compare_exchange_strong(&bind_search_state, &from, to);
}

/* The script's own hooks */

typedef struct script_hook {
  lua_Hook function;
  int mask, count;
} script_hook;

static const char script_hooks_key; /* a weak table from a Lua thread to its script_hook */

static void on_hook(lua_State *L, lua_Debug *event);

/* Pushes the table of hooks, and then the thread. */
static void push_hook_entry(lua_State *L, lua_State *thread) {
  bind_push_weak_table(L, &script_hooks_key, "k");
  if (!lua_checkstack(thread, 1)) luaL_error(L, "stack overflow");
  lua_pushthread(thread);
  lua_xmove(thread, L, 1);
}

bool bind_note_script_hook(lua_State *L, lua_State *thread) {
  script_hook hook = {NULL, lua_gethookmask(thread), lua_gethookcount(thread)};
  hook.function =
      lua_gethook(thread); /* It is read last, so it tells whether the other two are the script's. */
  if (hook.function == on_hook) return false;
  push_hook_entry(L, thread);
  *(script_hook *)lua_newuserdatauv(L, sizeof hook, 0) = hook;
  lua_rawset(L, -3);
  lua_pop(L, 1);
  return true;
}

static script_hook find_script_hook(lua_State *L, lua_State *thread) {
  push_hook_entry(L, thread);
  script_hook hook =
      lua_rawget(L, -2) == LUA_TUSERDATA ? *(script_hook *)lua_touserdata(L, -1) : (script_hook){0};
  lua_pop(L, 2);
  return hook;
}

/* A signal in the middle of this would leave a mixture of two hooks. */
static void restore(lua_State *thread, script_hook hook) {
  atomic_store(&is_restoring, true);
  lua_sethook(thread, hook.function, hook.mask, hook.count);
  atomic_store(&is_restoring, false);
}

bool bind_withdraw_interrupt(lua_State *L, lua_State *thread) {
  if (lua_gethook(thread) != on_hook) return false;
  restore(thread, find_script_hook(L, thread));
  return true;
}

/* Stepping */

static struct {
  script_hook hook, displaced;
  void (*pause)(lua_State *L);
} stepping;

/* An interrupt whose hook is waiting on the thread puts the right one back afterwards. */
static void replace_hook(lua_State *L, lua_Hook old, script_hook hook) {
  atomic_store(&is_restoring, true);
  if (old != on_hook && lua_gethook(L) == old) lua_sethook(L, hook.function, hook.mask, hook.count);
  atomic_store(&is_restoring, false);
}

void bind_begin_stepping(lua_State *L, lua_Hook hook, void (*pause)(lua_State *L)) {
  bind_note_script_hook(L, L);
  stepping.displaced = find_script_hook(L, L);
  stepping.hook = (script_hook){hook, LUA_MASKCALL | LUA_MASKRET | LUA_MASKCOUNT, 1};
  stepping.pause = pause;
  replace_hook(L, lua_gethook(L), stepping.hook);
}

void bind_end_stepping(lua_State *L) {
  lua_Hook hook = stepping.hook.function;
  stepping.hook.function = NULL;
  replace_hook(L, hook, stepping.displaced);
}

/* The script's thread */

/* A call or a return tells the place, but the shell stops a script only between two instructions. */
static void on_hook(lua_State *L, lua_Debug *event) {
  bool is_stepping = stepping.hook.function;
  script_hook own = is_stepping ? stepping.hook : find_script_hook(L, L);
  const bind_thread_chain *running = atomic_load(&bind_running_threads);
  /* Any other thread has inherited the hook from the one that made it. */
  bool is_interrupted = running && running->thread == L;
  if (is_interrupted && advance_search(BIND_SEARCH_WANTED, BIND_SEARCH_IN_HOOK)) {
    bind_describe_place(running, place_wanted);
    atomic_store(&bind_search_state, BIND_SEARCH_NONE);
  }
  if (event->event == LUA_HOOKCOUNT) {
    restore(L, own);
    if (is_stepping) stepping.pause(L);
    if (is_interrupted) bind_safepoint(L);
    if (is_stepping) own.function(L, event);
  } else if (own.mask & (event->event == LUA_HOOKRET ? LUA_MASKRET : LUA_MASKCALL)) {
    own.function(L, event);
  }
}

static void on_signal(int number) {
  (void)number;
  int error = errno;
  atomic_store(&is_handling, true);
  const bind_thread_chain *running = atomic_load(&bind_running_threads);
  if (running && pthread_equal(pthread_self(), script_thread) && !atomic_load(&is_restoring)) {
    lua_sethook(running->thread, on_hook, LUA_MASKCALL | LUA_MASKRET | LUA_MASKCOUNT, 1);
    if (atomic_load(&bind_is_in_long_call)) advance_search(BIND_SEARCH_WANTED, BIND_SEARCH_IN_LONG_CALL);
  }
  atomic_store(&is_handling, false);
  errno = error;
}

void bind_await_search(void) {
  while (atomic_load(&bind_search_state) == BIND_SEARCH_IN_LONG_CALL) lk_clock_sleep(signal_seconds / 20);
}

static bind_thread_chain main_thread;

void bind_allow_interrupts(lua_State *main) {
  bind_note_script_hook(main, main);
  main_thread.thread = main;
  script_thread = pthread_self();
  atomic_store(&bind_running_threads, &main_thread);
  sigaction(INTERRUPT_SIGNAL, &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_RESTART}, NULL);
}

void bind_forbid_interrupts(void) {
  signal(INTERRUPT_SIGNAL, SIG_DFL);
  atomic_store(&bind_running_threads, NULL);
  lua_sethook(main_thread.thread, NULL, 0, 0); /* This module is about to be unloaded. */
}

/* Other threads */

/* Setting a hook takes as long as the stack is deep, so signals at a fixed rate could starve the script. This
 * returns once the script has had a while without the handler. */
void bind_interrupt(void) {
  pthread_kill(script_thread, INTERRUPT_SIGNAL);
  for (bool was_handling = true; was_handling;) {
    was_handling = atomic_load(&is_handling);
    lk_clock_sleep(signal_seconds);
    was_handling = was_handling || atomic_load(&is_handling);
  }
}

/* The signal is repeated, since the script may enter a coroutine or a long call just after one. */
bool bind_find_script(lk_text *place, double seconds) {
  place_wanted = place;
  atomic_store(&bind_search_state, BIND_SEARCH_WANTED);
  for (double deadline = lk_clock_now() + seconds; atomic_load(&bind_search_state) != BIND_SEARCH_NONE;) {
    if (lk_clock_now() > deadline && advance_search(BIND_SEARCH_WANTED, BIND_SEARCH_NONE)) return false;
    bind_interrupt();
    if (atomic_load(&bind_search_state) != BIND_SEARCH_IN_LONG_CALL) continue;
    bind_describe_place(atomic_load(&bind_running_threads), place);
    atomic_store(&bind_search_state, BIND_SEARCH_NONE);
  }
  return true;
}
