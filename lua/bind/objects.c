/* Makes objects, which are userdata that own something in core. */
#include "bind/bind.h"

#include <string.h>

void *bind_test_object(lua_State *L, int index, const bind_class *class) {
  bind_object *object = lua_touserdata(L, index);
  /* A light userdata has no length. */
  if (!object || lua_rawlen(L, index) < sizeof(bind_object)) return NULL;
  return object->class == class ? object : NULL;
}

void *bind_check_object(lua_State *L, int index, const bind_class *class, const char *name) {
  void *object = bind_test_object(L, index, class);
  if (!object) bind_error(L, name, "expected a %s, got %s", class->name, bind_describe(L, index));
  return object;
}

/* Another finalizer can resurrect the userdata, so it is left in a state that no function accepts. */
static int finalize(lua_State *L) {
  const bind_class *class = lua_touserdata(L, lua_upvalueindex(1));
  bind_object *object = bind_test_object(L, 1, class);
  if (!object) return 0;
  class->release(object);
  if (class != &bind_tensor_class) object->class = NULL;
  return 0;
}

void bind_define_class(lua_State *L, const bind_class *class) {
  lua_newtable(L);
  lua_pushstring(L, class->name);
  lua_setfield(L, -2, "__name");
  lua_pushstring(L, class->name);
  lua_setfield(L, -2, "__metatable"); /* This hides __gc from scripts. */
  if (class->release) {
    lua_pushlightuserdata(L, (void *)class);
    lua_pushcclosure(L, finalize, 1);
    lua_setfield(L, -2, "__gc");
  }
  lua_pushvalue(L, -1);
  lua_rawsetp(L, LUA_REGISTRYINDEX, class);
}

void bind_define_class_with_methods(lua_State *L, const bind_class *class, const luaL_Reg *methods) {
  bind_define_class(L, class);
  lua_newtable(L);
  luaL_setfuncs(L, methods, 0);
  lua_setfield(L, -2, "__index");
  lua_pop(L, 1);
}

void *bind_new_object(lua_State *L, const bind_class *class, size_t bytes) {
  bind_object *object = memset(lua_newuserdatauv(L, bytes, 2), 0, bytes);
  object->class = class;
  lua_rawgetp(L, LUA_REGISTRYINDEX, class);
  lua_setmetatable(L, -2);
  return object;
}
