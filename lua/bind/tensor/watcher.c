/* Lua code can read a table only if that is one of its upvalues or in one of its local slots, which include
 * the temporary ones. So a hook that sees every call, and looks at the slots before every instruction, learns
 * of each table before it is read or written. It needs only the debug API, and changes no table. It also
 * reports the sentinels of lua/lockstep/capture/counters.lua. */
#include "bind/tensor/watcher.h"

#include "bind/interrupt.h"

#include <dlfcn.h>
#include <math.h>
#include <stdio.h>

/* These are the arguments of start_watching, which lua/lockstep/capture/watcher.lua describes. They stay on
 * the stack of the helper thread. */
enum { WATCHER = 1, PENDING, MET, CALLED, SHALLOW, SENTINELS, HOLDERS };
enum { TOUCH = HOLDERS + 1, MEET, CALL, HAND_OVER, READ, LEND, STEP, ENTER, LEAVE };

static struct {
  /* The callbacks run on a thread of their own. On the watched one they would leave what they had handled in
   * slots that a later look would take for the script's. */
  lua_State *helper;
  bool is_in_script, is_in_frame;
  bool reports_steps, reports_library; /* what watch_closely asked for */
  bool has_called;                     /* since the script's last instruction */
  bool must_enter;                     /* the frame is new, or a table in it has just been touched */
  char failure[256];                   /* the first error of a callback */
} watch;

static const char helper_key;

/* Looks up the value on top of L's stack in one of the helper's tables. The results are 0 for nil, 1 for
 * false, and 2 for any other value. */
static int look_up(lua_State *L, int table) {
  lua_pushvalue(L, -1);
  lua_xmove(L, watch.helper, 1);
  int found = lua_rawget(watch.helper, table) == LUA_TNIL ? 0 : 1 + lua_toboolean(watch.helper, -1);
  lua_pop(watch.helper, 1);
  return found;
}

/* Calls callback(watcher, is_in_script, ...) with copies of the top `count` values of L. Its result stays on
 * the helper's stack until the next call. */
static void tell(lua_State *L, int callback, int count) {
  lua_State *helper = watch.helper;
  lua_settop(helper, LEAVE);
  lua_pushvalue(helper, callback);
  lua_pushvalue(helper, WATCHER);
  lua_pushboolean(helper, watch.is_in_script);
  for (int i = 0; i < count; i++) lua_pushvalue(L, -count);
  lua_xmove(L, helper, count);
  if (lua_pcall(helper, 2 + count, 1, 0) == LUA_OK) return;
  if (!watch.failure[0])
    snprintf(watch.failure, sizeof watch.failure, "%s",
             lua_type(helper, -1) == LUA_TSTRING ? lua_tostring(helper, -1) : "an error");
  lua_pushnil(helper);
}

static void enter_frame(lua_State *L, lua_Debug *frame) {
  lua_getinfo(L, "S", frame);
  frame->currentline = 1; /* A function that was stripped has no lines, but is still the script's. */
  watch.is_in_script = bind_is_scripts(frame);
  watch.is_in_frame = true;
  watch.must_enter = true;
}

/* is_in_script stays as it is, so a C function that is called through pcall counts as the script's call. */
static void leave_frame(lua_State *L) {
  if (watch.is_in_frame && (watch.is_in_script || watch.reports_library)) tell(L, LEAVE, 0);
  watch.is_in_frame = false;
}

static void look_at_slots(lua_State *L, lua_Debug *frame) {
  for (int slot = 1; lua_getlocal(L, frame, slot); slot++) {
    if (lua_type(L, -1) == LUA_TFUNCTION) {
      if (!lua_iscfunction(L, -1) && !look_up(L, MET)) {
        lua_getinfo(L, "f", frame);
        tell(L, MEET, 2);
        lua_pop(L, 1);
      }
    } else if (lua_type(L, -1) >= LUA_TTABLE && look_up(L, PENDING)) {
      tell(L, TOUCH, 1);
      if (!lua_isnil(watch.helper, -1)) {
        lua_xmove(watch.helper, L, 1);
        lua_setlocal(L, frame, slot);
      }
      watch.must_enter = true;
    } else if (lua_istable(L, -1) && look_up(L, SENTINELS)) {
      lua_pushinteger(L, slot);
      tell(L, READ, 2);
      lua_pop(L, 1);
      if (!lua_isnil(watch.helper, -1)) {
        lua_xmove(watch.helper, L, 1);
        lua_setlocal(L, frame, slot);
      }
    }
    lua_pop(L, 1);
  }
}

/* The function on top of the stack is a shallow one. It may read the fields of its arguments. */
static void see_shallow_call(lua_State *L, lua_Debug *frame) {
  for (int slot = 1; lua_getlocal(L, frame, slot); slot++) {
    if (lua_istable(L, -1) && look_up(L, HOLDERS)) {
      if (!lua_getlocal(L, frame, slot + 1)) lua_pushnil(L);
      lua_pushthread(L);
      tell(L, LEND, 4);
      lua_pop(L, 2);
    }
    lua_pop(L, 1);
  }
}

static void see_instruction(lua_State *L, lua_Debug *frame) {
  if (!watch.is_in_frame) enter_frame(L, frame);
  look_at_slots(L, frame);
  if (watch.must_enter && (watch.is_in_script || watch.reports_library)) {
    tell(L, ENTER, 0);
    if (watch.is_in_script) look_at_slots(L, frame); /* An upvalue that is still open may be one of them. */
  }
  watch.must_enter = false;
  if (!watch.is_in_script) return;
  if (watch.reports_steps) {
    lua_pushthread(L);
    lua_pushboolean(L, watch.has_called);
    tell(L, STEP, 2);
    lua_pop(L, 2);
  }
  watch.has_called = false;
}

/* A prompt is about to run, and must find no sentinel in a slot. */
static void pause_frame(lua_State *L) {
  lua_Debug frame;
  if (watch.is_in_frame && lua_getstack(L, 0, &frame)) look_at_slots(L, &frame);
  leave_frame(L);
}

static void see_call(lua_State *L, lua_Debug *frame) {
  watch.has_called = true;
  lua_getinfo(L, "fu", frame);
  if (look_up(L, CALLED) <= watch.is_in_script) tell(L, CALL, 1);
  bool is_c = lua_iscfunction(L, -1), reads_deeply = is_c && !look_up(L, SHALLOW);
  if (is_c && !reads_deeply) see_shallow_call(L, frame);
  lua_pop(L, 1);
  for (int slot = frame->nparams + 1; (!is_c || reads_deeply) && lua_getlocal(L, frame, slot); slot++) {
    if (is_c && lua_istable(L, -1)) tell(L, HAND_OVER, 1);
    lua_pop(L, 1);
    if (is_c) continue;
    /* Beyond its parameters, a new frame still holds what earlier calls left there. */
    lua_pushnil(L);
    lua_setlocal(L, frame, slot);
  }
}

static void hook(lua_State *L, lua_Debug *event) {
  if (!watch.helper) {
    lua_sethook(L, NULL, 0, 0); /* A coroutine has inherited the hook and outlived the watch. */
  } else if (event->event == LUA_HOOKCOUNT) {
    see_instruction(L, event);
  } else {
    leave_frame(L);
    if (event->event != LUA_HOOKRET) see_call(L, event);
  }
}

static int start_watching(lua_State *L) {
  luaL_argcheck(L, !watch.helper, 1, "another watcher is at work");
  for (int i = WATCHER; i <= LEAVE; i++) luaL_checktype(L, i, i < TOUCH ? LUA_TTABLE : LUA_TFUNCTION);
  lua_settop(L, LEAVE);
  lua_State *helper = lua_newthread(L);
  lua_rawsetp(L, LUA_REGISTRYINDEX, &helper_key);
  lua_sethook(helper, NULL, 0, 0);
  lua_xmove(L, helper, LEAVE);
  bind_begin_stepping(L, hook, pause_frame);
  watch.helper = helper;
  watch.is_in_script = watch.is_in_frame = watch.reports_steps = watch.reports_library = false;
  watch.failure[0] = '\0';
  return 0;
}

/* watch_closely(steps, library) says whether to report each of the script's instructions, and whether to
 * report the library's frames as the script's are. */
static int watch_closely(lua_State *L) {
  watch.reports_steps = lua_toboolean(L, 1);
  watch.reports_library = lua_toboolean(L, 2);
  return 0;
}

/* Returns the first error of a callback, if there was one. */
static int stop_watching(lua_State *L) {
  if (watch.helper) {
    watch.helper = NULL;
    bind_end_stepping(L);
    lua_pushnil(L);
    lua_rawsetp(L, LUA_REGISTRYINDEX, &helper_key);
  }
  lua_pushstring(L, watch.failure[0] ? watch.failure : NULL);
  return 1;
}

static int is_own_function(lua_State *L) {
  Dl_info its, own;
  lua_CFunction function = lua_tocfunction(L, 1);
  lua_pushboolean(L, function && dladdr((void *)function, &its) && dladdr((void *)is_own_function, &own) &&
                         its.dli_fbase == own.dli_fbase);
  return 1;
}

/* Unlike Lua's equality, this tells 1 from 1.0 and 0.0 from -0.0, and finds a NaN the same as itself. */
static bool are_same(lua_State *L, int a, int b) {
  if (lua_type(L, a) != LUA_TNUMBER || lua_type(L, b) != LUA_TNUMBER) return lua_rawequal(L, a, b);
  if (lua_isinteger(L, a) || lua_isinteger(L, b))
    return lua_isinteger(L, a) == lua_isinteger(L, b) && lua_rawequal(L, a, b);
  lua_Number x = lua_tonumber(L, a), y = lua_tonumber(L, b);
  return x == y ? !signbit(x) == !signbit(y) : isnan(x) && isnan(y);
}

static int same_value(lua_State *L) {
  lua_settop(L, 2);
  lua_pushboolean(L, are_same(L, 1, 2));
  return 1;
}

/* count_same_fields(holder, copy, ignored) returns how many fields the holder has, apart from the ignored
 * ones, or nothing if one of them differs from the copy's. */
static int count_same_fields(lua_State *L) {
  for (int i = 1; i <= 3; i++) luaL_checktype(L, i, LUA_TTABLE);
  lua_Integer count = 0;
  lua_settop(L, 3);
  for (lua_pushnil(L); lua_next(L, 1); lua_settop(L, 4)) {
    lua_pushvalue(L, 4);
    lua_rawget(L, 2);
    if (are_same(L, 5, 6)) {
      count++;
      continue;
    }
    lua_pushvalue(L, 4);
    if (lua_rawget(L, 3) == LUA_TNIL) return 0;
  }
  lua_pushinteger(L, count);
  return 1;
}

void bind_open_watcher(lua_State *L) {
  static const luaL_Reg functions[] = {{"start_watching", start_watching},
                                       {"stop_watching", stop_watching},
                                       {"is_own_function", is_own_function},
                                       {"same_value", same_value},
                                       {"count_same_fields", count_same_fields},
                                       {"watch_closely", watch_closely},
                                       {NULL, NULL}};
  luaL_setfuncs(L, functions, 0);
}
