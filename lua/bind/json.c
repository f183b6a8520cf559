/* JSON text to Lua values. */
#include "bind.h"

#include <jansson.h>

typedef struct document {
  bind_object object;
  json_t *root;
} document;

static void release(void *object) {
  document *parsed = object;
  json_decref(parsed->root);
  parsed->root = NULL;
}

static const bind_class document_class = {"lockstep.Json", release};

/* jansson limits the depth. */
static void push_value(lua_State *L, json_t *value) {
  luaL_checkstack(L, 3, "JSON is nested too deeply");
  if (json_is_object(value)) {
    const char *key = NULL;
    json_t *field = NULL;
    lua_createtable(L, 0, (int)json_object_size(value));
    json_object_foreach(value, key, field) {
      push_value(L, field);
      lua_setfield(L, -2, key);
    }
  } else if (json_is_array(value)) {
    lua_createtable(L, (int)json_array_size(value), 0);
    for (size_t i = 0; i < json_array_size(value); i++) {
      push_value(L, json_array_get(value, i));
      lua_rawseti(L, -2, (lua_Integer)i + 1);
    }
  } else if (json_is_string(value)) {
    lua_pushlstring(L, json_string_value(value), json_string_length(value));
  } else if (json_is_integer(value)) {
    lua_pushinteger(L, json_integer_value(value));
  } else if (json_is_real(value)) {
    lua_pushnumber(L, json_real_value(value));
  } else if (json_is_boolean(value)) {
    lua_pushboolean(L, json_is_true(value));
  } else {
    lua_pushlightuserdata(L, NULL);
  }
}

/* Returns the value, or nil and what is wrong with the text. */
static int decode(lua_State *L) {
  size_t length = 0;
  const char *text = luaL_checklstring(L, 1, &length);
  document *parsed = bind_new_object(L, &document_class, sizeof *parsed);
  json_error_t error;
  parsed->root = json_loadb(text, length, JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, &error);
  if (!parsed->root) {
    lua_pushnil(L);
    lua_pushfstring(L, "%s, at line %d, column %d", error.text, error.line, error.column);
    return 2;
  }
  push_value(L, parsed->root);
  release(parsed);
  return 1;
}

void bind_open_json(lua_State *L) {
  bind_define_class(L, &document_class);
  lua_pop(L, 1);
  lua_pushcfunction(L, decode);
  lua_setfield(L, -2, "decode_json");
  lua_pushlightuserdata(L, NULL);
  lua_setfield(L, -2, "json_null");
}
