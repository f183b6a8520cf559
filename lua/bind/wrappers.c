/* Wraps the standard functions that interrupts must know about (see interrupt.h). A wrapper calls the
 * standard C function directly, in its own frame, so errors, tracebacks and the limit on nested C calls are
 * the same as without it. */
#include "bind/interrupt.h"

#include <errno.h>
#include <stdlib.h>

static lua_CFunction standard_resume, standard_close, standard_sethook, standard_gethook;

/* Given a coroutine, the standard function returns its errors and does not raise them. */
static int resume(lua_State *L) {
  bind_thread_chain link = {lua_tothread(L, 1),
                            atomic_load_explicit(&bind_running_threads, memory_order_relaxed)};
  if (!link.thread) return standard_resume(L);
  atomic_store_explicit(&bind_running_threads, &link, memory_order_release);
  int count = standard_resume(L);
  atomic_store_explicit(&bind_running_threads, link.resumer, memory_order_release);
  return count;
}

/* This is the function that coroutine.wrap returns. The standard one raises past its caller, which could then
 * not take the coroutine off the chain. */
static int resume_wrapped(lua_State *L) {
  lua_pushvalue(L, lua_upvalueindex(1));
  lua_insert(L, 1);
  int count = resume(L);
  if (lua_toboolean(L, -count)) return count - 1;
  int status = lua_status(lua_tothread(L, 1));
  if (status != LUA_OK && status != LUA_YIELD) { /* Closing its variables may replace the error. */
    lua_settop(L, 1);
    standard_close(L);
  }
  if (status != LUA_ERRMEM && lua_type(L, -1) == LUA_TSTRING) {
    luaL_where(L, 1);
    lua_insert(L, -2);
    lua_concat(L, 2);
  }
  return lua_error(L);
}

static int wrap(lua_State *L) {
  luaL_checktype(L, 1, LUA_TFUNCTION);
  lua_State *thread = lua_newthread(L);
  lua_pushvalue(L, 1);
  lua_xmove(L, thread, 1);
  lua_pushcclosure(L, resume_wrapped, 1);
  return 1;
}

static lua_State *hooked_thread(lua_State *L) { return lua_isthread(L, 1) ? lua_tothread(L, 1) : L; }

/* sethook and gethook start again if an interrupt has set its hook in the meantime. */

static int sethook(lua_State *L) {
  int top = lua_gettop(L);
  do {
    standard_sethook(L);
    lua_settop(L, top);
  } while (!bind_note_script_hook(L, hooked_thread(L)));
  return 0;
}

static int gethook(lua_State *L) {
  lua_State *thread = hooked_thread(L);
  for (int top = lua_gettop(L);; lua_settop(L, top)) {
    int count = standard_gethook(L);
    if (!bind_withdraw_interrupt(L, thread)) return count;
  }
}

/* Runs os.execute as a long call. */
static int execute(lua_State *L) {
  const char *command = luaL_optstring(L, 1, NULL);
  bind_begin_long_call();
  errno = 0;
  int status = system(command), error = errno; /* NOLINT(cert-env33-c): running a command is its purpose */
  bind_end_long_call(LK_OK);
  errno = error;
  if (command) return luaL_execresult(L, status);
  lua_pushboolean(L, status);
  return 1;
}

/* Installs a wrapper, and returns the function that it replaces. A NULL wrapper leaves that in place. */
static lua_CFunction replace(lua_State *L, const char *library, const char *name, lua_CFunction wrapper) {
  lua_getglobal(L, library);
  lua_getfield(L, -1, name);
  lua_CFunction standard = lua_tocfunction(L, -1);
  if (!standard) luaL_error(L, "%s.%s is not Lua's own function", library, name);
  lua_pushcfunction(L, wrapper ? wrapper : standard);
  lua_setfield(L, -3, name);
  lua_pop(L, 2);
  return standard;
}

void bind_wrap_standard_library(lua_State *L) {
  standard_resume = replace(L, "coroutine", "resume", resume);
  standard_close = replace(L, "coroutine", "close", NULL);
  standard_sethook = replace(L, "debug", "sethook", sethook);
  standard_gethook = replace(L, "debug", "gethook", gethook);
  replace(L, "coroutine", "wrap", wrap);
  replace(L, "os", "execute", execute);
}
