/* What lk.capture needs of core: recording a call, replaying it, and agreeing on either with other ranks. */
#include "bind/tensor/tensor.h"

#include "autograd/recorded.h"
#include "base/hash.h"
#include "comm/recorded.h"

#include <string.h>

static const char name[] = "capture";

typedef struct recording_object {
  bind_object object;
  lk_recording *recording;
  bool is_replaying;
} recording_object;

typedef struct party_object {
  bind_object object;
  lk_party party;
} party_object;

static void release_recording(void *object) {
  recording_object *holder = object;
  lk_recording_free(holder->recording);
  holder->recording = NULL;
}

static void release_party(void *object) { lk_party_clear(&((party_object *)object)->party); }

static const bind_class recording_class = {"lockstep.Recording", release_recording},
                        party_class = {"lockstep.Party", release_party};

static int call_numbered(lua_State *L) {
  if (!bind_push_callback(L, *(const int64_t *)lua_touserdata(L, 1)))
    bind_error(L, name, "a function of the recording has been collected");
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

/* party:agree(bytes) returns the least of each. */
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

/* party:rehearse(fn) calls it, and returns the names of the GPUs that it used. */
static int rehearse(lua_State *L) {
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

/* Recordings */

static lk_status run_step(void *id) {
  LK_TRY(lk_recording_watch_tensors());
  LK_TRY(lk_recording_watch_calls());
  return call_back(id);
}

/* party:record(device, fn) calls it, and returns the recording, or nil and why there is none. */
static int record(lua_State *L) {
  lk_party *party = check_party(L);
  lk_device *device = NULL;
  luaL_checktype(L, 3, LUA_TFUNCTION);
  BIND_CALL(L, name, lk_device_get(luaL_checkstring(L, 2), &device));
  int64_t id = bind_number_callback(L, 3);
  recording_object *made = bind_new_object(L, &recording_class, sizeof *made);
  BIND_CALL(L, name, lk_calls_prepare_recording());
  BIND_CALL(L, name, lk_reducers_prepare_recording());
  lk_party_watch(party);
  lk_status status = lk_record(device, run_step, &id, &made->recording);
  lk_party_watch(NULL);
  if (status != LK_OK) bind_raise(L, name, status);
  if (made->recording) return 1;
  lua_pushnil(L);
  lua_pushstring(L, lk_error_message());
  return 2;
}

static recording_object *check_recording(lua_State *L) {
  recording_object *object = bind_check_object(L, 1, &recording_class, name);
  if (!object->recording || object->is_replaying) bind_error(L, name, "the recording is freed or in use");
  return object;
}

static int fit(lua_State *L) {
  lua_pushinteger(L, lk_recording_fit(check_recording(L)->recording));
  return 1;
}

static int replay(lua_State *L) {
  recording_object *object = check_recording(L);
  bind_enter(L, name);
  object->is_replaying = true;
  lk_status status = lk_recording_replay(object->recording);
  object->is_replaying = false;
  if (status != LK_OK) bind_raise(L, name, status);
  return 0;
}

static int free_recording(lua_State *L) {
  release_recording(check_recording(L));
  return 0;
}

/* The recording in progress */

/* on_replay(fn): the caller keeps the function alive. */
static int on_replay(lua_State *L) {
  static const lk_part_type type = {sizeof(int64_t), .repeat = call_back};
  luaL_checktype(L, 1, LUA_TFUNCTION);
  int64_t id = bind_number_callback(L, 1), *kept = NULL;
  if (!lk_active_recording) return 0;
  BIND_CALL(L, name, lk_recording_add_part(&type, &kept));
  *kept = id;
  return 0;
}

static int interrupt_for_check(lua_State *L) {
  BIND_CALL(L, name, lk_recording_interrupt("the replicas were due to be compared"));
  return 0;
}

static int make_way(lua_State *L) {
  (void)L;
  lk_recording_make_way();
  return 0;
}

static int has_used(lua_State *L) {
  const bind_handle *handle = bind_check_object(L, 1, &bind_tensor_class, name);
  lua_pushboolean(L, handle->tensor && lk_recording_has_used(handle->tensor));
  return 1;
}

/* Nothing, where a call cannot be captured. Otherwise a number for the scopes that are open. */
static int capture_context(lua_State *L) {
  if (!lk_device_any_is_open(LK_DEVICE_CUDA) || lk_recording_in_launch() || lk_checkpoint_is_running() ||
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
                                           {"rehearse", rehearse},
                                           {"record", record},
                                           {NULL, NULL}};
  static const luaL_Reg recording_methods[] = {
      {"fit", fit}, {"replay", replay}, {"free", free_recording}, {NULL, NULL}};
  static const luaL_Reg functions[] = {{"party", new_party},
                                       {"on_replay", on_replay},
                                       {"interrupt_for_check", interrupt_for_check},
                                       {"recording_make_way", make_way},
                                       {"recording_has_used", has_used},
                                       {"capture_context", capture_context},
                                       {NULL, NULL}};
  bind_define_class_with_methods(L, &party_class, party_methods);
  bind_define_class_with_methods(L, &recording_class, recording_methods);
  luaL_setfuncs(L, functions, 0);
}
