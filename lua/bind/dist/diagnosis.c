/* Lets reports say where the script is, and injects faults. */
#include "bind/dist/dist.h"
#include "bind/interrupt.h"

#include "base/embedder.h"
#include "watchdog/fault.h"
#include "watchdog/watchdog.h"

#include <limits.h>

static const double locate_seconds = 0.5;

static void locate(lk_text *place) {
  if (!bind_find_script(place, locate_seconds)) lk_text_add(place, "in code that cannot be interrupted");
}

static void set_finder(void (*find_script)(lk_text *place)) {
  lk_embedder embedder = *lk_embedder_get();
  embedder.find_script = find_script;
  lk_embedder_set(&embedder);
}

static void stop_watching(void *object) {
  (void)object;
  set_finder(NULL);
  bind_forbid_interrupts();
}

/* From now on, reports can say where this state's script is. It takes over SIGURG, and wraps some standard
 * functions. */
static int watch_script(lua_State *L) {
  static const bind_class class = {"lockstep.Watch", stop_watching};
  if (lua_rawgetp(L, LUA_REGISTRYINDEX, &class) != LUA_TNIL) return 0;
  bind_define_class(L, &class);
  bind_new_object(L, &class, sizeof(bind_object));
  lua_rawsetp(L, LUA_REGISTRYINDEX, &class);
  bind_wrap_standard_library(L);
  lua_rawgeti(L, LUA_REGISTRYINDEX, LUA_RIDX_MAINTHREAD);
  bind_allow_interrupts(lua_tothread(L, -1));
  set_finder(locate);
  return 0;
}

#define NAME(value, name) name,
static const char *const action_names[] = {LK_FAULT_ACTIONS(NAME) NULL};
static const char *const kind_names[] = {LK_COLLECTIVES(NAME) NULL};

lk_fault bind_check_fault(lua_State *L, int index) {
  luaL_checktype(L, index, LUA_TTABLE);
  static const char *const fields[] = {"action", "rank", "collective", "at", "seconds"};
  int first = lua_gettop(L) + 1;
  for (int i = 0; i < LK_LENGTH(fields); i++) lua_getfield(L, index, fields[i]);
  lk_fault fault = {.action = (lk_fault_action)luaL_checkoption(L, first, NULL, action_names),
                    .rank = (int)LK_MIN(luaL_checkinteger(L, first + 1), INT_MAX),
                    .kind = lua_isnil(L, first + 2) ? LK_ANY_COLLECTIVE
                                                    : luaL_checkoption(L, first + 2, NULL, kind_names),
                    .at = luaL_optinteger(L, first + 3, 1),
                    .seconds = luaL_optnumber(L, first + 4, 0)};
  lua_settop(L, first - 1);
  return fault;
}

static int arm_fault(lua_State *L) {
  lk_fault fault = bind_check_fault(L, 1);
  BIND_CALL(L, "fault", lk_fault_arm(&fault));
  return 0;
}

static int abort_job(lua_State *L) {
  (void)L;
  lk_job_abort();
  return 0;
}

/* note_step(count) records how many steps the optimizer has now taken. */
static int note_step(lua_State *L) {
  lua_Integer steps = luaL_checkinteger(L, 1);
  lk_site site;
  bind_locate(L, site.text, sizeof site.text);
  lk_job_note_step(steps, &site);
  return 0;
}

static void set_names(lua_State *L, const char *key, const char *const *names) {
  lua_newtable(L);
  for (int i = 0; names[i]; i++) {
    lua_pushstring(L, names[i]);
    lua_rawseti(L, -2, i + 1);
  }
  lua_setfield(L, -2, key);
}

void bind_open_diagnosis(lua_State *L) {
  static const luaL_Reg functions[] = {{"watch_script", watch_script},
                                       {"arm_fault", arm_fault},
                                       {"abort_job", abort_job},
                                       {"note_step", note_step},
                                       {NULL, NULL}};
  luaL_setfuncs(L, functions, 0);
  set_names(L, "fault_actions", action_names);
  set_names(L, "collective_names", kind_names);
}
