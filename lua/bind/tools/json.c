/* Decodes JSON text into Lua values. */
#include "bind/tools/tools.h"

#include "base/heap.h"

#include <ctype.h>
#include <errno.h>
#include <jansson.h>
#include <math.h>
#include <string.h>

/* Python writes numbers that Jansson refuses: NaN, Infinity, -Infinity, and integers beyond 64 bits. Each is
 * replaced by 0 before parsing, and is restored afterwards by its position among the text's numbers. */
typedef struct lifted_number {
  size_t place;
  double value;
} lifted_number;

typedef struct document {
  bind_object object;
  json_t *root;
  char *text; /* a copy, without the lifted numbers */
  lifted_number *lifted;
  size_t lifted_count, lifted_capacity;
  size_t numbers_pushed, lifted_pushed;
} document;

static void release(void *object) {
  document *parsed = object;
  json_decref(parsed->root);
  free(parsed->text);
  free(parsed->lifted);
  *parsed = (document){.object = parsed->object};
}

static const bind_class document_class = {"lockstep.Json", release};

static bool is_word(const char *at, size_t length, const char *word) {
  return length == strlen(word) && memcmp(at, word, length) == 0;
}

static bool needs_lifting(const char *at, size_t length) {
  if (is_word(at, length, "NaN") || is_word(at, length, "Infinity") || is_word(at, length, "-Infinity"))
    return true;
  char *end = NULL;
  errno = 0;
  (void)strtoll(at, &end, 10);
  return errno == ERANGE && end == at + length && at[*at == '-'] != '0' && isfinite(strtod(at, NULL));
}

static lk_status lift_numbers(document *parsed, const char *text, size_t length) {
  LK_TRY(LK_NEW(parsed->text, length + 1));
  memcpy(parsed->text, text, length);
  bool in_string = false;
  for (size_t at = 0, place = 0, step = 1; at < length; at += step) {
    char *token = parsed->text + at;
    in_string ^= *token == '"';
    step = in_string && *token == '\\' ? 2 : 1;
    if (in_string || !(isdigit((unsigned char)*token) || *token == '-' || *token == 'N' || *token == 'I'))
      continue;
    step = strcspn(token, ",:]}\" \t\r\n");
    if (needs_lifting(token, step)) {
      LK_TRY(LK_RESERVE(parsed->lifted, parsed->lifted_capacity, parsed->lifted_count + 1));
      parsed->lifted[parsed->lifted_count++] = (lifted_number){place, strtod(token, NULL)};
      memset(token, ' ', step);
      *token = '0';
    }
    place++;
  }
  return LK_OK;
}

static void push_number(lua_State *L, document *parsed, const json_t *value) {
  size_t place = parsed->numbers_pushed++, next = parsed->lifted_pushed;
  if (next < parsed->lifted_count && parsed->lifted[next].place == place)
    lua_pushnumber(L, parsed->lifted[parsed->lifted_pushed++].value);
  else if (json_is_integer(value))
    lua_pushinteger(L, json_integer_value(value));
  else
    lua_pushnumber(L, json_real_value(value));
}

/* Jansson limits the depth, and keeps an object's keys in the text's order. */
static void push_value(lua_State *L, document *parsed, json_t *value) {
  luaL_checkstack(L, 3, "JSON is nested too deeply");
  if (json_is_object(value)) {
    const char *key = NULL;
    json_t *field = NULL;
    lua_createtable(L, 0, (int)json_object_size(value));
    json_object_foreach(value, key, field) {
      push_value(L, parsed, field);
      lua_setfield(L, -2, key);
    }
  } else if (json_is_array(value)) {
    lua_createtable(L, (int)json_array_size(value), 0);
    for (size_t i = 0; i < json_array_size(value); i++) {
      push_value(L, parsed, json_array_get(value, i));
      lua_rawseti(L, -2, (lua_Integer)i + 1);
    }
  } else if (json_is_string(value)) {
    lua_pushlstring(L, json_string_value(value), json_string_length(value));
  } else if (json_is_number(value)) {
    push_number(L, parsed, value);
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
  BIND_CALL(L, "json.decode", lift_numbers(parsed, text, length));
  parsed->root =
      json_loadb(parsed->text, length, JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, &error);
  if (!parsed->root) {
    lua_pushnil(L);
    lua_pushfstring(L, "%s, at line %d, column %d", error.text, error.line, error.column);
    return 2;
  }
  push_value(L, parsed, parsed->root);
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
