/* What running a function again needs: checkpointed segments, saved tensors, and the random generators. */
#include "bind.h"

#include <string.h>

/* In the registry: the body of the innermost checkpoint that is in its first run. */
static const char body_key;

void bind_keep_running_checkpoint(lua_State *L, int handle) {
  if (!lk_checkpoint_is_running()) return;
  handle = lua_absindex(L, handle);
  if (lua_rawgetp(L, LUA_REGISTRYINDEX, &body_key) != LUA_TNIL) bind_keep(L, handle, -1);
  lua_pop(L, 1);
}

typedef struct body_call {
  int64_t id;
  bool again;
} body_call;

static int run_body(lua_State *L) {
  const body_call *call = lua_touserdata(L, 1);
  if (!bind_push_callback(L, call->id))
    bind_error(L, "backward", "a checkpointed function has been collected");
  lua_pushboolean(L, call->again);
  lua_call(L, 1, 0);
  return 0;
}

static lk_status call_body(int64_t id, bool again) {
  return bind_call_back(run_body, &(body_call){id, again});
}

/* checkpoint(body): every tensor that the body puts in the graph keeps it alive, returned or not. */
static int checkpoint(lua_State *L) {
  luaL_checktype(L, 1, LUA_TFUNCTION);
  lua_settop(L, 1);
  int64_t id = bind_number_callback(L, 1);
  bind_enter(L, "checkpoint");
  lua_rawgetp(L, LUA_REGISTRYINDEX, &body_key);
  lua_pushvalue(L, 1);
  lua_rawsetp(L, LUA_REGISTRYINDEX, &body_key);
  lk_status status = lk_checkpoint(call_body, id);
  lua_pushvalue(L, 2);
  lua_rawsetp(L, LUA_REGISTRYINDEX, &body_key);
  if (status != LK_OK) bind_raise(L, "checkpoint", status);
  return 0;
}

/* An alias that no broadcast of buffers will overwrite. Making it does not count as reading the tensor. */
static int save(lua_State *L) {
  const bind_handle *handle = bind_test_object(L, 1, &bind_tensor_class);
  const lk_tensor *tensor =
      handle && handle->tensor ? handle->tensor : bind_check_tensor(L, 1, "save_for_backward");
  lk_tensor **saved = bind_new_handle(L);
  BIND_CALL(L, "save_for_backward", lk_tensor_save(tensor, saved));
  return 1;
}

static int spare_saved(lua_State *L) {
  BIND_CALL(L, "DDP", lk_tensor_spare_saved(bind_check_tensor(L, 1, "DDP")));
  return 0;
}

/* Lua offers no way to read the state of math.random, which is that function's one upvalue. NULL if a script
 * has replaced it. */
static void *math_random_state(lua_State *L, int index, size_t *bytes) {
  bool is_stock = lua_iscfunction(L, index) && lua_getupvalue(L, index, 1) &&
                  lua_type(L, -1) == LUA_TUSERDATA && !lua_getmetatable(L, -1);
  *bytes = is_stock ? lua_rawlen(L, -1) : 0;
  return is_stock ? lua_touserdata(L, -1) : NULL;
}

/* random_state(math.random) returns both generators' states as a string. */
static int random_state(lua_State *L) {
  size_t bytes = 0;
  const char *lua_state = math_random_state(L, 1, &bytes);
  lk_random own = lk_random_state();
  lua_pushlstring(L, (const char *)&own, sizeof own);
  lua_pushlstring(L, lua_state, bytes);
  lua_concat(L, 2);
  return 1;
}

/* set_random_state(math.random, state) */
static int set_random_state(lua_State *L) {
  size_t length = 0, bytes = 0;
  const char *state = luaL_checklstring(L, 2, &length);
  void *lua_state = math_random_state(L, 1, &bytes);
  lk_random own;
  luaL_argcheck(L, length == sizeof own + bytes, 2, "expected what random_state returns");
  memcpy(&own, state, sizeof own);
  lk_random_set_state(own);
  if (lua_state) memcpy(lua_state, state + sizeof own, bytes);
  return 0;
}

void bind_open_replay(lua_State *L) {
  static const luaL_Reg functions[] = {{"checkpoint", checkpoint},
                                       {"save_tensor", save},
                                       {"spare_saved", spare_saved},
                                       {"random_state", random_state},
                                       {"set_random_state", set_random_state},
                                       {NULL, NULL}};
  luaL_setfuncs(L, functions, 0);
}
