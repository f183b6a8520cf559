/* These functions let lk.capture capture a call, replay it, and agree on either with other ranks. */
#include "bind/tensor/tensor.h"
#include "bind/tensor/watcher.h"

#include "base/hash.h"
#include "capture/collectives.h"
#include "capture/tensors.h"

#include <string.h>

static const char name[] = "capture";

typedef struct capture_object {
  bind_object object;
  lk_capture *capture;
  bool is_replaying;
} capture_object;

typedef struct party_object {
  bind_object object;
  lk_party party;
} party_object;

static void release_capture(void *object) {
  capture_object *holder = object;
  lk_capture_free(holder->capture);
  holder->capture = NULL;
}

static void release_party(void *object) { lk_party_clear(&((party_object *)object)->party); }

static const bind_class capture_class = {"lockstep.Graph", release_capture},
                        party_class = {"lockstep.Party", release_party};

static int call_numbered(lua_State *L) {
  if (!bind_push_callback(L, *(const int64_t *)lua_touserdata(L, 1)))
    bind_error(L, name, "a function of the capture has been collected");
  lua_call(L, 0, 0);
  return 0;
}

static lk_status call_back(void *id) { return bind_call_back(call_numbered, id); }

/* Parties */

static lk_party *check_party(lua_State *L) {
  return &((party_object *)bind_check_object(L, 1, &party_class, name))->party;
}

static int new_party(lua_State *L) {
  bind_new_object(L, &party_class, sizeof(party_object));
  return 1;
}

static int count_groups(lua_State *L) {
  lua_pushinteger(L, (lua_Integer)check_party(L)->count);
  return 1;
}

/* party:agree(bytes) returns the least value of each byte over the ranks. */
static int agree(lua_State *L) {
  size_t count = 0;
  const char *own = luaL_checklstring(L, 2, &count);
  uint8_t values[64];
  luaL_argcheck(L, count <= sizeof values, 2, "too long");
  memcpy(values, own, count);
  BIND_CALL(L, name, lk_party_agree(check_party(L), values, (int)count));
  lua_pushlstring(L, (const char *)values, count);
  return 1;
}

/* party:warm_up(fn) calls fn, and returns the names of the GPUs that it used. */
static int warm_up(lua_State *L) {
  luaL_checktype(L, 2, LUA_TFUNCTION);
  int64_t id = bind_number_callback(L, 2);
  bind_enter(L, name);
  lk_party_watch(check_party(L));
  lk_devices_take_used();
  lk_status status = call_back(&id);
  lk_party_watch(NULL);
  if (status != LK_OK) bind_raise(L, name, status);
  uint64_t used = lk_devices_take_used();
  luaL_checkstack(L, LK_MAX_DEVICES, NULL);
  for (int index = 0; index < LK_MAX_DEVICES; index++) {
    if (used >> index & 1) lua_pushfstring(L, "%s:%d", lk_device_type_name(LK_DEVICE_CUDA), index);
  }
  return __builtin_popcountll(used);
}

/* Captures */

/* party:capture(device, fn) calls fn, and returns the capture, or nil and why there is none. */
static int capture_step(lua_State *L) {
  lk_party *party = check_party(L);
  lk_device *device = NULL;
  luaL_checktype(L, 3, LUA_TFUNCTION);
  BIND_CALL(L, name, lk_device_get(luaL_checkstring(L, 2), &device));
  int64_t id = bind_number_callback(L, 3);
  capture_object *made = bind_new_object(L, &capture_class, sizeof *made);
  BIND_CALL(L, name, lk_calls_prepare_capture());
  BIND_CALL(L, name, lk_reducers_prepare_capture());
  lk_party_watch(party);
  lk_status status = lk_capture_step(device, call_back, &id, &made->capture);
  lk_party_watch(NULL);
  if (status != LK_OK) bind_raise(L, name, status);
  if (made->capture) return 1;
  lua_pushnil(L);
  lua_pushstring(L, lk_error_message());
  return 2;
}

static capture_object *check_capture(lua_State *L) {
  capture_object *object = bind_check_object(L, 1, &capture_class, name);
  if (!object->capture || object->is_replaying) bind_error(L, name, "the capture is freed or in use");
  return object;
}

static int fit(lua_State *L) {
  lua_pushinteger(L, lk_capture_fit(check_capture(L)->capture));
  return 1;
}

static int replay(lua_State *L) {
  capture_object *object = check_capture(L);
  bind_enter(L, name);
  object->is_replaying = true;
  lk_status status = lk_capture_replay(object->capture);
  object->is_replaying = false;
  if (status != LK_OK) bind_raise(L, name, status);
  return 0;
}

static int free_capture(lua_State *L) {
  release_capture(check_capture(L));
  return 0;
}

/* The capture in progress */

/* on_replay(fn) adds a replay hook that calls fn. The caller keeps the function alive. */
static int on_replay(lua_State *L) {
  static const lk_replay_hook_type type = {sizeof(int64_t), .repeat = call_back};
  luaL_checktype(L, 1, LUA_TFUNCTION);
  int64_t id = bind_number_callback(L, 1), *kept = NULL;
  if (!lk_is_capturing()) return 0;
  BIND_CALL(L, name, lk_capture_add_hook(&type, &kept));
  *kept = id;
  return 0;
}

static int interrupt_for_check(lua_State *L) {
  BIND_CALL(L, name, lk_capture_interrupt("the replicas were due to be compared"));
  return 0;
}

static int make_way(lua_State *L) {
  (void)L;
  lk_capture_make_way();
  return 0;
}

static int has_used(lua_State *L) {
  const bind_handle *handle = bind_check_object(L, 1, &bind_tensor_class, name);
  lua_pushboolean(L, handle->tensor && lk_capture_has_used(handle->tensor));
  return 1;
}

/* Returns a number that identifies the open scopes, or nothing where a call cannot be captured. */
static int capture_context(lua_State *L) {
  if (!lk_device_any_is_open(LK_DEVICE_CUDA) || lk_capture_is_launching() || lk_checkpoint_is_running() ||
      !lk_reducers_are_at_rest())
    return 0;
  uint64_t digest = LK_HASH_START;
  for (const lk_scope *scope = bind_scope_of(L); scope; scope = scope->outer) {
    digest = lk_hash_add(digest, (const void *)&scope->key, sizeof scope->key);
    digest = lk_hash_add(digest, &scope->value, sizeof scope->value);
  }
  lua_pushinteger(L, (lua_Integer)digest);
  return 1;
}

void bind_open_capture(lua_State *L) {
  static const luaL_Reg party_methods[] = {{"count_groups", count_groups},
                                           {"agree", agree},
                                           {"warm_up", warm_up},
                                           {"capture", capture_step},
                                           {NULL, NULL}};
  static const luaL_Reg capture_methods[] = {
      {"fit", fit}, {"replay", replay}, {"free", free_capture}, {NULL, NULL}};
  static const luaL_Reg functions[] = {{"party", new_party},
                                       {"on_replay", on_replay},
                                       {"interrupt_for_check", interrupt_for_check},
                                       {"capture_make_way", make_way},
                                       {"capture_has_used", has_used},
                                       {"capture_context", capture_context},
                                       {NULL, NULL}};
  bind_define_class_with_methods(L, &party_class, party_methods);
  bind_define_class_with_methods(L, &capture_class, capture_methods);
  luaL_setfuncs(L, functions, 0);
  bind_open_watcher(L);
}
