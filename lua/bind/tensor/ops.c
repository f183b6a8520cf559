/* Makes a Lua function of every declared op. */
#include "bind/interrupt.h"
#include "bind/tensor/tensor.h"

#include "api/plugin_loader.h"
#include "ops/registry.h"

#include <string.h>

typedef struct bound_op {
  lk_op_entry *entry;
  bool computes_with_operands;
} bound_op;

/* Asks lockstep.bytecode about the calling line. `x ~= 0` calls no metamethod, so nothing else can tell its
 * result from a `true` that the script means. */
static bool caller_uses_comparison(lua_State *L) {
  lua_Debug frame;
  if (!lua_getstack(L, 1, &frame) || !lua_getinfo(L, "l", &frame) || frame.currentline <= 0) return false;
  int top = lua_gettop(L);
  luaL_checkstack(L, 5, NULL);
  bool uses = lua_getglobal(L, "require") == LUA_TFUNCTION;
  if (uses) {
    lua_pushliteral(L, "lockstep.bytecode");
    lua_call(L, 1, 1);
    lua_getfield(L, -1, "uses_comparison");
    lua_getinfo(L, "f", &frame);
    lua_pushinteger(L, frame.currentline);
    lua_call(L, 2, 1);
    uses = lua_toboolean(L, -1);
  }
  lua_settop(L, top);
  return uses;
}

/* `x == 1` is always false and `x ~= 1` always true, so a boolean operand is nearly always that slip. A
 * function takes true as PyTorch's does, as the number 1, unless a comparison made it. A strict one, which is
 * an operator or a method that returns a new tensor, never does. */
static void refuse_booleans(lua_State *L, const bound_op *bound, const lk_value *in, bool is_strict) {
  const lk_signature *signature = bound->entry->signature;
  for (int i = 0; i < signature->count; i++) {
    const lk_parameter *parameter = &signature->parameter[i];
    if (parameter->type != LK_TYPE_OPERAND || !in[i].given || in[i].tensor) continue;
    if (in[i].operand.number.dtype != LK_BOOL) continue;
    if (in[i].operand.number.as.integer && !is_strict && !caller_uses_comparison(L)) continue;
    lua_pushboolean(L, in[i].operand.number.as.integer != 0);
    int value = lua_gettop(L);
    bind_error(L, bound->entry->op->name, "%s must be a tensor or a number, got %s%s", parameter->name,
               bind_describe(L, value), bind_equality_advice(L, value));
  }
}

/* These store an operand or test for it, so a boolean is a value like any other. */
static bool takes_booleans(const lk_op *op) {
  static const char *const names[] = {"eq",           "eq_",        "ne",          "ne_",       "where",
                                      "copy_",        "fill_",      "scatter",     "scatter_",  "masked_fill",
                                      "masked_fill_", "index_fill", "index_fill_", "index_put", "index_put_"};
  for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
    if (strcmp(op->name, names[i]) == 0) return true;
  }
  return false;
}

enum { MOST_RESULTS = 3 };

static int most_tensors(lk_result_kind kind) {
  if (kind == LK_RESULT_LIST) return 0;
  return kind == LK_RESULT_TRIPLE ? MOST_RESULTS : kind == LK_RESULT_PAIR ? 2 : 1;
}

static int call(lua_State *L, bool is_strict) {
  bound_op *bound = lua_touserdata(L, lua_upvalueindex(1));
  lk_op_entry *entry = bound->entry;
  const char *name = entry->op->name;
  if (!entry->signature) BIND_CALL(L, name, lk_op_entry_parse(entry));
  lk_value in[LK_MAX_PARAMETERS];
  bind_call noted = bind_begin_call(L);
  bind_read_op_arguments(L, name, entry->signature, in);
  if (bound->computes_with_operands) refuse_booleans(L, bound, in, is_strict);
  int argument_count = lua_gettop(L);
  lk_tensor_list *list = NULL;
  lk_tensor **handles[MOST_RESULTS] = {0};
  for (int i = 0; i < most_tensors(entry->results); i++) handles[i] = bind_new_handle(L);
  if (entry->results == LK_RESULT_LIST || entry->results == LK_RESULT_TENSOR_OR_LIST) list = bind_new_list(L);

  bind_enter(L, name);
  lk_results out = {0};
  lk_status status = BIND_LONG(lk_op_entry_call(entry, in, &out));
  if (status != LK_OK) {
    lk_results_clear(&out);
    bind_raise(L, name, status);
  }
  if (list && !out.tensor) {
    *list = out.list;
    bind_end_call(L, name, &noted, list->items, list->count);
    bind_push_list(L, list, argument_count);
    return 1;
  }
  if (!out.tensor) {
    lua_pushboolean(L, out.truth);
    return 1;
  }
  lk_tensor *results[MOST_RESULTS] = {out.tensor, out.second, out.third};
  int count = 0;
  for (; count < MOST_RESULTS && results[count] && handles[count]; count++) *handles[count] = results[count];
  bind_end_call(L, name, &noted, results, count);
  for (int i = 1; i <= count; i++) bind_finish_result(L, argument_count + i, argument_count);
  lua_settop(L, argument_count + count);
  return count;
}

static int call_as_declared(lua_State *L) { return call(L, false); }

static int call_strictly(lua_State *L) { return call(L, true); }

static void set_string(lua_State *L, const char *key, const char *value) {
  lua_pushstring(L, value);
  lua_setfield(L, -2, key);
}

static void push_op(lua_State *L, lk_op_entry *entry) {
  const lk_op *op = entry->op;
  lua_createtable(L, 0, 5);
  set_string(L, "name", op->name);
  set_string(L, "signature", op->signature);
  set_string(L, "help", op->help);
  lua_pushboolean(L, op->functional);
  lua_setfield(L, -2, "functional");
  bound_op *bound = lua_newuserdatauv(L, sizeof *bound, 0);
  *bound = (bound_op){entry, strstr(op->signature, "operand") && !takes_booleans(op)};
  if (bound->computes_with_operands && !lk_op_is_in_place(op)) {
    lua_pushvalue(L, -1);
    lua_pushcclosure(L, call_strictly, 1);
    lua_setfield(L, -3, "strict_call");
  }
  lua_pushcclosure(L, call_as_declared, 1);
  lua_setfield(L, -2, "call");
}

static void push_ops(lua_State *L, lk_op_range range) {
  lua_createtable(L, range.count, 0);
  for (int i = 0; i < range.count; i++) {
    push_op(L, lk_registry_at(range.first + i));
    lua_rawseti(L, -2, i + 1);
  }
}

/* load_plugin(path) returns the ops that the plug-in defined, in the form of `ops`. */
static int load_plugin(lua_State *L) {
  BIND_ARGUMENTS(L, "load_plugin", 1, "string path");
  lk_op_range defined = {0};
  BIND_CALL(L, "load_plugin", lk_op_plugin_load(in[0].string, &defined));
  push_ops(L, defined);
  return 1;
}

void bind_open_ops(lua_State *L) {
  push_ops(L, (lk_op_range){0, lk_registry_count()});
  lua_setfield(L, -2, "ops");
  lua_pushcfunction(L, load_plugin);
  lua_setfield(L, -2, "load_plugin");
}
