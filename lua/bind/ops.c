/* Makes a Lua function of every declared op. */
#include "interrupt.h"

#include "base/trace.h"
#include "ops/autocast.h"
#include "tensor/claim.h"

#include <string.h>

typedef enum result_kind { UNPARSED, TENSOR, TWO_TENSORS, LIST } result_kind;

/* Signatures are parsed on first use, to keep start-up short. */
typedef struct bound_op {
  const lk_op *op;
  result_kind results;
  bool computes_with_operands;
  bool is_in_place, reads_only_shape; /* what it does with its first tensor */
  int in_place_flag;                  /* the parameter that makes it work in place, or 0 */
  lk_signature signature;
} bound_op;

static bool ends_in(const char *name, const char *ending) {
  return strlen(name) >= strlen(ending) && strcmp(name + strlen(name) - strlen(ending), ending) == 0;
}

static void parse(lua_State *L, bound_op *bound) {
  BIND_CALL(L, bound->op->name, lk_signature_parse(bound->op->signature, &bound->signature));
  bound->is_in_place = ends_in(bound->op->name, "_");
  bound->reads_only_shape = ends_in(bound->op->name, "_like");
  for (int i = 1; i < bound->signature.count; i++) {
    if (strcmp(bound->signature.parameter[i].name, "inplace") == 0) bound->in_place_flag = i;
  }
  const char *results = bound->signature.results;
  bound->results = strcmp(results, "tensors") == 0 ? LIST : strchr(results, ',') ? TWO_TENSORS : TENSOR;
}

static lk_status run(const bound_op *bound, lk_value *in, lk_results *out) {
  LK_TRACE("op", bound->op->name);
  bool takes_tensor = bound->signature.parameter[0].type == LK_TYPE_TENSOR && !bound->reads_only_shape;
  const lk_tensor *x = takes_tensor && in[0].given ? in[0].tensor : NULL;
  if (bound->is_in_place || (bound->in_place_flag && in[bound->in_place_flag].flag))
    LK_TRY(lk_claims_check_write(x));
  lk_status status = lk_autocast_call(bound->op, &bound->signature, in, out);
  /* A view reads no element, and only the result tells whether an op such as reshape has made one. */
  const lk_tensor *result = out->list.count > 0 ? out->list.items[0] : out->tensor;
  if (x && status != LK_ERROR_CALLBACK && (!result || result->storage != x->storage))
    LK_TRY(lk_claims_check_read(x));
  return status;
}

/* `x == 1` is always false and `x ~= 1` always true, so a boolean operand is nearly always that slip. A
 * function takes true as PyTorch's does, as the number 1. A strict one, which is an operator or a method that
 * returns a new tensor, does not. */
static void refuse_booleans(lua_State *L, const bound_op *bound, const lk_value *in, bool is_strict) {
  for (int i = 0; i < bound->signature.count; i++) {
    const lk_parameter *parameter = &bound->signature.parameter[i];
    if (parameter->type != LK_TYPE_OPERAND || !in[i].given || in[i].tensor) continue;
    if (in[i].operand.number.dtype != LK_BOOL || (in[i].operand.number.as.integer && !is_strict)) continue;
    lua_pushboolean(L, in[i].operand.number.as.integer != 0);
    int value = lua_gettop(L);
    bind_error(L, bound->op->name, "%s must be a tensor or a number, got %s%s", parameter->name,
               bind_describe(L, value), bind_equality_advice(L, value));
  }
}

/* These store an operand or test for it, so a boolean is a value like any other. */
static bool takes_booleans(const lk_op *op) {
  static const char *const names[] = {"eq",    "eq_",     "ne",       "ne_",         "where",       "copy_",
                                      "fill_", "scatter", "scatter_", "masked_fill", "masked_fill_"};
  for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
    if (strcmp(op->name, names[i]) == 0) return true;
  }
  return false;
}

static int call(lua_State *L, bool is_strict) {
  bound_op *bound = lua_touserdata(L, lua_upvalueindex(1));
  const char *name = bound->op->name;
  if (bound->results == UNPARSED) parse(L, bound);
  lk_value in[LK_MAX_PARAMETERS];
  bind_call noted = bind_begin_call(L);
  bind_read_op_arguments(L, name, &bound->signature, in);
  if (bound->computes_with_operands) refuse_booleans(L, bound, in, is_strict);
  int argument_count = lua_gettop(L);
  lk_tensor_list *list = bound->results == LIST ? bind_new_list(L) : NULL;
  lk_tensor **first = list ? NULL : bind_new_handle(L);
  lk_tensor **second = bound->results == TWO_TENSORS ? bind_new_handle(L) : NULL;

  bind_enter(L, name);
  lk_results out = {0};
  lk_status status = BIND_LONG(run(bound, in, &out));
  if (status != LK_OK) {
    lk_results_clear(&out);
    bind_raise(L, name, status);
  }
  if (list) {
    *list = out.list;
    bind_end_call(L, name, &noted, list->items, list->count);
    bind_push_list(L, list, argument_count);
    return 1;
  }
  if (!out.tensor) {
    lua_pushboolean(L, out.truth);
    return 1;
  }
  *first = out.tensor;
  if (second) *second = out.second;
  bind_end_call(L, name, &noted, (lk_tensor *[]){out.tensor, out.second}, 2);
  bind_finish_result(L, argument_count + 1, argument_count);
  int count = out.second ? 2 : 1;
  lua_settop(L, argument_count + count);
  return count;
}

static int call_as_declared(lua_State *L) { return call(L, false); }

static int call_strictly(lua_State *L) { return call(L, true); }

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
    *bound = (bound_op){.op = op, .results = UNPARSED};
    bound->computes_with_operands = strstr(op->signature, "operand") && !takes_booleans(op);
    if (bound->computes_with_operands && !ends_in(op->name, "_")) {
      lua_pushvalue(L, -1);
      lua_pushcclosure(L, call_strictly, 1);
      lua_setfield(L, -3, "strict_call");
    }
    lua_pushcclosure(L, call_as_declared, 1);
    lua_setfield(L, -2, "call");
    lua_rawseti(L, -2, ++listed);
  }
  lua_setfield(L, -2, "ops");
}
