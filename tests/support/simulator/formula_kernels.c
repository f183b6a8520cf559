/* A Lua module with which the specs run any element-wise kernel by name, including those that the ops reach
 * only with rare shapes or dtypes. */
#include "bind/tensor/tensor.h"

#include "tensor/loop.h"

typedef struct formula {
  lk_kernel kernel;
  const char *kind;
  int arity;
} formula;

static formula formulas[] = {
#define LK_FORMULA(formula, kind, inputs, value, help) {{.name = #formula}, #kind, LK_COUNT_ARGUMENTS inputs},
#define LK_DERIVATIVE(formula, input, operands, value) \
  {{.name = #formula "." #input}, "FLOATING", LK_COUNT_ARGUMENTS operands},
#include "kernels/formulas/all.def"
};

static lk_tensor *check_tensor(lua_State *L, int index) {
  luaL_checktype(L, index, LUA_TUSERDATA);
  return ((const bind_handle *)lua_touserdata(L, index))->tensor;
}

/* run(dtype, output, input...) computes in that dtype. The tensors must have one shape and one device. */
static int run(lua_State *L) {
  formula *chosen = lua_touserdata(L, lua_upvalueindex(1));
  lk_operand inputs[LK_LOOP_MAX_OPERANDS];
  lk_dtype dtype = LK_BOOL;
  for (int i = 0; i < chosen->arity; i++) inputs[i] = LK_TENSOR(check_tensor(L, 3 + i));
  if (lk_dtype_parse(luaL_checkstring(L, 1), &dtype) != LK_OK ||
      lk_loop_run(&chosen->kernel, dtype, check_tensor(L, 2), inputs, chosen->arity) != LK_OK)
    return luaL_error(L, "%s", lk_error_message());
  return 0;
}

int luaopen_formula_kernels(lua_State *L);

/* The module maps each kernel's name to its kind, its arity and its function `run`. */
int luaopen_formula_kernels(lua_State *L) {
  lua_newtable(L);
  for (size_t i = 0; i < sizeof formulas / sizeof *formulas; i++) {
    lua_newtable(L);
    lua_pushstring(L, formulas[i].kind);
    lua_setfield(L, -2, "kind");
    lua_pushinteger(L, formulas[i].arity);
    lua_setfield(L, -2, "arity");
    lua_pushlightuserdata(L, &formulas[i]);
    lua_pushcclosure(L, run, 1);
    lua_setfield(L, -2, "run");
    lua_setfield(L, -2, formulas[i].kernel.name);
  }
  return 1;
}
