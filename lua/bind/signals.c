/* Putting off SIGTERM until a script is ready for it. */
#include "bind.h"

#include "comm/job.h"

#include <signal.h>

static atomic_bool received;
static bool catching;
static struct sigaction displaced;

static void note_signal(int number) {
  (void)number;
  atomic_store(&received, true);
}

static void ask_for_grace(double seconds) {
  atomic_store(&lk_job()->ranks[lk_job_rank()].grace_ms, (int)(seconds * 1000));
}

/* catch_sigterm(grace) returns false if it is being caught already. */
static int catch_sigterm(lua_State *L) {
  double grace = luaL_checknumber(L, 1);
  luaL_argcheck(L, grace >= 0 && grace <= 1e6, 1, "out of range");
  lua_pushboolean(L, !catching);
  if (catching) return 1;
  catching = true;
  ask_for_grace(grace);
  sigaction(SIGTERM, &(struct sigaction){.sa_handler = note_signal, .sa_flags = SA_RESTART}, &displaced);
  return 1;
}

static int sigterm_received(lua_State *L) {
  lua_pushboolean(L, atomic_load(&received));
  return 1;
}

/* release_sigterm(handled). A signal that the script has not handled takes effect now. */
static int release_sigterm(lua_State *L) {
  if (!catching) return 0;
  catching = false;
  sigaction(SIGTERM, &displaced, NULL);
  ask_for_grace(0);
  if (atomic_exchange(&received, false) && !lua_toboolean(L, 1)) raise(SIGTERM);
  return 0;
}

void bind_open_signals(lua_State *L) {
  static const luaL_Reg functions[] = {{"catch_sigterm", catch_sigterm},
                                       {"sigterm_received", sigterm_received},
                                       {"release_sigterm", release_sigterm},
                                       {NULL, NULL}};
  luaL_setfuncs(L, functions, 0);
}
