/* Makes a Lua function of every declared op. Nothing here knows any one of them. */
#include "bind.h"

#include "base/trace.h"
#include "ops/autocast.h"

#include <string.h>

typedef enum result_kind { UNPARSED, TENSOR, TWO_TENSORS, LIST } result_kind;

/* Signatures are parsed on first use, to keep start-up short. */
typedef struct bound_op {
  const lk_op *op;
  result_kind results;
  lk_signature signature;
} bound_op;

static void parse(lua_State *L, bound_op *bound) {
  BIND_CALL(L, bound->op->name, lk_signature_parse(bound->op->signature, &bound->signature));
  const char *results = bound->signature.results;
  bound->results = strcmp(results, "tensors") == 0 ? LIST : strchr(results, ',') ? TWO_TENSORS : TENSOR;
}

static lk_status run(const bound_op *bound, lk_value *in, lk_results *out) {
  LK_TRACE("op", bound->op->name);
  return lk_autocast_call(bound->op, &bound->signature, in, out);
}

static int call_op(lua_State *L) {
  bound_op *bound = lua_touserdata(L, lua_upvalueindex(1));
  const char *name = bound->op->name;
  if (bound->results == UNPARSED) parse(L, bound);
  lk_value in[LK_MAX_PARAMETERS];
  bind_read_arguments(L, name, &bound->signature, 1, lua_gettop(L), in);
  int argument_count = lua_gettop(L);
  lk_tensor_list *list = bound->results == LIST ? bind_new_list(L) : NULL;
  lk_tensor **first = list ? NULL : bind_new_handle(L);
  lk_tensor **second = bound->results == TWO_TENSORS ? bind_new_handle(L) : NULL;

  bind_enter(L, name);
  lk_results out = {0};
  lk_status status = run(bound, in, &out);
  if (status != LK_OK) {
    lk_results_clear(&out);
    bind_raise(L, name, status);
  }
  if (list) {
    *list = out.list;
    bind_push_list(L, list, argument_count);
    return 1;
  }
  if (!out.tensor) {
    lua_pushboolean(L, out.truth);
    return 1;
  }
  *first = out.tensor;
  if (second) *second = out.second;
  bind_finish_result(L, argument_count + 1, argument_count);
  int count = out.second ? 2 : 1;
  lua_settop(L, argument_count + count);
  return count;
}

static void set_string(lua_State *L, const char *key, const char *value) {
  lua_pushstring(L, value);
  lua_setfield(L, -2, key);
}

void bind_open_ops(lua_State *L) {
  lua_createtable(L, lk_op_count(), 0);
  for (int i = 0, listed = 0; i < lk_op_count(); i++) {
    const lk_op *op = lk_op_at(i);
    if (!op->help) continue;
    lua_createtable(L, 0, 5);
    set_string(L, "name", op->name);
    set_string(L, "signature", op->signature);
    set_string(L, "help", op->help);
    lua_pushboolean(L, op->functional);
    lua_setfield(L, -2, "functional");
    bound_op *bound = lua_newuserdatauv(L, sizeof *bound, 0);
    bound->op = op;
    bound->results = UNPARSED;
    lua_pushcclosure(L, call_op, 1);
    lua_setfield(L, -2, "call");
    lua_rawseti(L, -2, ++listed);
  }
  lua_setfield(L, -2, "ops");
}
