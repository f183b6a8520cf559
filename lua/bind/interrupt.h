/* Lets another thread reach the script. Until one does, no hook is set.
 *
 * The other thread sends a signal to the script's thread. Lua may then be in any state, so the handler calls
 * lua_sethook, which is written for that, and nothing else of Lua's. The script's frames are read only at two
 * kinds of moment, when they are known to be whole:
 *   - in the hook, by the script's own thread;
 *   - during a long call, by the thread that asks. A long call is C code that is marked as not using Lua, and
 *     it does not return to Lua until the reading is over.
 *
 * The handler cannot ask Lua which coroutine is running or which hook the script has set. So wrappers.c puts
 * wrappers in the standard library that keep a record of both. */
#pragma once

#include "bind/bind.h"

#include "base/text.h"

#include <stdatomic.h>

/* The running Lua thread, then the one that resumed it, and so on up to the main thread. */
typedef struct bind_thread_chain {
  lua_State *thread;
  const struct bind_thread_chain *resumer;
} bind_thread_chain;

/* Call both on the script's thread: the first with its main Lua thread, the second before that closes. */
void bind_allow_interrupts(lua_State *main);
void bind_forbid_interrupts(void);

/* From another thread. Has the script call bind_safepoint before its next Lua instruction. */
void bind_interrupt(void);
/* From another thread, one at a time. Adds where the script is, or returns false if it was not reached in
 * time. */
bool bind_find_script(lk_text *place, double seconds);

/* Long calls. They are inline, since every op is one. */

typedef enum bind_search {
  BIND_SEARCH_NONE,
  BIND_SEARCH_WANTED,
  BIND_SEARCH_IN_HOOK,
  BIND_SEARCH_IN_LONG_CALL
} bind_search;

extern _Atomic bind_search bind_search_state;
extern atomic_bool bind_is_in_long_call;

void bind_await_search(void);

/* Only the signal handler reads the flag, and it runs on the same thread, so no barrier is paid for. */
static inline void bind_begin_long_call(void) {
  atomic_signal_fence(memory_order_seq_cst);
  atomic_store_explicit(&bind_is_in_long_call, true, memory_order_relaxed);
}

/* Returns its argument. */
static inline lk_status bind_end_long_call(lk_status status) {
  atomic_store_explicit(&bind_is_in_long_call, false, memory_order_relaxed);
  atomic_signal_fence(memory_order_seq_cst);
  if (atomic_load_explicit(&bind_search_state, memory_order_acquire) == BIND_SEARCH_IN_LONG_CALL)
    bind_await_search();
  return status;
}

/* Marks a call into core as long. Its arguments must not use Lua either. Core's callbacks may, since
 * runtime.c ends the long call for as long as they run. */
#define BIND_LONG(call) (bind_begin_long_call(), bind_end_long_call(call))

/* Until bind_end_stepping, `hook` takes the place of the script's on this thread, and gets every call, return
 * and instruction. An interrupt makes it miss none of them, and calls `pause` before it serves the shell. */
void bind_begin_stepping(lua_State *L, lua_Hook hook, void (*pause)(lua_State *L));
void bind_end_stepping(lua_State *L);

/* For wrappers.c. */

extern _Atomic(const bind_thread_chain *) bind_running_threads;

/* Notes the hook that the script has just set on a thread, so that it is put back after an interrupt. Returns
 * false if an interrupt has replaced it already, and then it must be set again. */
bool bind_note_script_hook(lua_State *L, lua_State *thread);
/* If an interrupt's hook is waiting on the thread, puts the script's back and returns true. */
bool bind_withdraw_interrupt(lua_State *L, lua_State *thread);

/* wrappers.c */
void bind_wrap_standard_library(lua_State *L);

/* errors.c: "in sleep at a.lua:3, called from a.lua:9", in the script's own frames. It changes nothing in
 * Lua, and allocates nothing. */
void bind_describe_place(const bind_thread_chain *threads, lk_text *text);
