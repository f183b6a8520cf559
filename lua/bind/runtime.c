/* Handles the ways in which core calls back into Lua: callbacks, garbage collection, safepoints, and asking
 * for the script's line. */
#include "bind/interrupt.h"

#include "base/embedder.h"
#include "job/safepoint.h"

static lua_State *running, *finalizer_thread;
static bool collecting;

void bind_enter(lua_State *L, const char *name) {
  if (collecting)
    bind_error(L, name, "a __gc metamethod cannot use tensors while an op is waiting for memory");
  running = L;
  lk_scope_switch(bind_scope_of(L));
}

static const char callbacks_key;

int64_t bind_number_callback(lua_State *L, int index) {
  static int64_t last_id;
  int64_t id = ++last_id;
  index = lua_absindex(L, index);
  bind_push_weak_table(L, &callbacks_key, "v");
  lua_pushvalue(L, index);
  lua_rawseti(L, -2, id);
  lua_pop(L, 1);
  return id;
}

bool bind_push_callback(lua_State *L, int64_t id) {
  bind_push_weak_table(L, &callbacks_key, "v");
  return lua_rawgeti(L, -1, id) == LUA_TFUNCTION;
}

void bind_forget_callback(lua_State *L, int64_t id) {
  bind_push_weak_table(L, &callbacks_key, "v");
  lua_pushnil(L);
  lua_rawseti(L, -2, id);
  lua_pop(L, 1);
}

/* Core is about to use Lua. Returns whether that has ended a long call, which must then begin again. */
static bool pause_long_call(void) {
  bool was_in_long_call = atomic_load_explicit(&bind_is_in_long_call, memory_order_relaxed);
  bind_end_long_call(LK_OK);
  return was_in_long_call;
}

/* After a failure the message handler stays below the error, which is how a later callback knows of it. */
static lk_status call_protected(lua_CFunction body, void *data) {
  lua_State *L = running;
  const lk_scope *scope = lk_scope_innermost();
  if (!lua_checkstack(L, LUA_MINSTACK)) return LK_FAIL(LK_ERROR_MEMORY, "the Lua stack is full");
  bool follows_failure = lua_gettop(L) >= 2 && lua_tocfunction(L, -2) == bind_note_traceback;
  lua_pushcfunction(L, bind_note_traceback);
  int handler = lua_gettop(L);
  lua_pushcfunction(L, body);
  lua_pushlightuserdata(L, data);
  int status = lua_pcall(L, 1, 0, follows_failure ? 0 : handler);
  if (status != LUA_OK)
    lk_error_set("%s", lua_type(L, -1) == LUA_TSTRING ? lua_tostring(L, -1) : "a Lua callback failed");
  if (status == LUA_OK || follows_failure) lua_settop(L, handler - 1);
  running = L;
  lk_scope_switch(scope);
  return status == LUA_OK ? LK_OK : LK_ERROR_CALLBACK;
}

lk_status bind_call_back(lua_CFunction body, void *data) {
  bool paused = pause_long_call();
  lk_status status = call_protected(body, data);
  if (paused) bind_begin_long_call();
  return status;
}

void bind_call_aside(lua_CFunction body, void *data) {
  bool paused = pause_long_call();
  lua_State *L = running;
  int top = lua_gettop(L);
  if (call_protected(body, data) != LK_OK) {
    lua_warning(L, "the shell failed: ", true);
    lua_warning(L, lk_error_message(), false);
  }
  lua_settop(L, top);
  if (paused) bind_begin_long_call();
}

bool bind_can_enter(void) { return !collecting; }

bool bind_safepoint(lua_State *L) {
  if (!lk_safepoint_is_requested() || !bind_can_enter()) return false;
  bind_enter(L, "shell");
  return lk_safepoint_run() != LK_OK;
}

/* Finalizers run on a coroutine kept for the purpose, whatever state the running one's stack is in. */
static void collect(bool full) {
  lua_State *thread = finalizer_thread;
  bool paused = pause_long_call();
  collecting = true;
  /* A step of size 0 is never a major collection, and it postpones Lua's own, so old garbage would pile
   * up. */
  lua_gc(thread, full ? LUA_GCCOLLECT : LUA_GCSTEP, lua_gc(thread, LUA_GCCOUNT) + 1);
  collecting = false;
  int kibibytes = full ? lua_gc(thread, LUA_GCCOUNT) : 0;
  if (kibibytes > 0) lk_memory_note_collector_heap((size_t)kibibytes << 10);
  if (paused) bind_begin_long_call();
}

/* These two only read frames, which is safe beside another reader. */

static void locate_line(char *text, size_t size) { bind_locate(running, text, size); }

static void locate_call(lk_call_site *site) { bind_locate_call(running, site); }

static void leave_state(void *object) {
  (void)object;
  lk_embedder_set(&(lk_embedder){0});
  lk_scope_switch(NULL);
}

void bind_push_weak_table(lua_State *L, const void *key, const char *mode) {
  if (lua_rawgetp(L, LUA_REGISTRYINDEX, key) == LUA_TTABLE) return;
  lua_pop(L, 1);
  lua_newtable(L);
  lua_newtable(L);
  lua_pushstring(L, mode);
  lua_setfield(L, -2, "__mode");
  lua_setmetatable(L, -2);
  lua_pushvalue(L, -1);
  lua_rawsetp(L, LUA_REGISTRYINDEX, key);
}

void bind_open_runtime(lua_State *L) {
  static const bind_class class = {"lockstep.Runtime", leave_state};
  static const char key;
  bool opened = lua_rawgetp(L, LUA_REGISTRYINDEX, &key) != LUA_TNIL;
  lua_pop(L, 1);
  if (opened) return;
  bind_define_class(L, &class);
  lua_pop(L, 1);
  bind_new_object(L, &class, sizeof(bind_object));
  finalizer_thread = lua_newthread(L);
  lua_setiuservalue(L, -2, 1);
  lua_rawsetp(L, LUA_REGISTRYINDEX, &key);
  lk_embedder embedder = *lk_embedder_get();
  embedder.collect = collect;
  embedder.locate_line = locate_line;
  embedder.locate_call = locate_call;
  lk_embedder_set(&embedder);
}
