#include "bind.h"

typedef struct optimizer_object {
  bind_object object;
  lk_optimizer *optimizer;
  int64_t count;
} optimizer_object;

static void release(void *object) { lk_optimizer_free(((optimizer_object *)object)->optimizer); }

static const bind_class optimizer_class = {"lockstep.FusedOptimizer", release};

static lk_optimizer *check(lua_State *L, const char *name) {
  return ((optimizer_object *)bind_check_object(L, 1, &optimizer_class, name))->optimizer;
}

/* optimizer(name, parameters) */
static int create(lua_State *L) {
  const char *name = luaL_checkstring(L, 1);
  lk_tensor_list *parameters = bind_check_list(L, 2, BIND_DENSE, name);
  optimizer_object *made = bind_new_object(L, &optimizer_class, sizeof *made);
  BIND_CALL(L, name, lk_optimizer_new(parameters, &made->optimizer));
  made->count = parameters->count;
  lk_tensor_list_clear(parameters);
  return 1;
}

/* Returns whether any gradient has no reducer. */
static int check_reduced(lua_State *L) {
  BIND_CALL(L, "step", lk_optimizer_check(check(L, "step")));
  lua_pushboolean(L, lk_optimizer_has_loose_gradient(check(L, "step")));
  return 1;
}

static int has_loose_gradient(lua_State *L) {
  lua_pushboolean(L, lk_parameter_has_loose_gradient(bind_check_tensor(L, 1, "step")));
  return 1;
}

/* check_reduced(parameter, name) */
static int check_parameter_reduced(lua_State *L) {
  const char *name = luaL_checkstring(L, 2);
  BIND_CALL(L, name, lk_parameter_check_reduced(bind_check_tensor(L, 1, name)));
  return 0;
}

static int is_unreduced(lua_State *L) {
  lua_pushboolean(L, lk_parameter_is_unreduced(bind_check_tensor(L, 1, "is_unreduced")));
  return 1;
}

static int mark_unreduced(lua_State *L) {
  lk_parameter_mark_unreduced(bind_check_tensor(L, 1, "mark_unreduced"));
  return 0;
}

static int sgd(lua_State *L) {
  BIND_ARGUMENTS(L, "step", 2,
                 "number lr, number momentum, number dampening, number weight_decay, bool nesterov");
  lk_sgd_settings settings = {in[0].number, in[1].number, in[2].number, in[3].number, in[4].flag};
  BIND_CALL(L, "step", lk_optimizer_step_sgd(check(L, "step"), &settings));
  return 0;
}

static int adam(lua_State *L) {
  BIND_ARGUMENTS(L, "step", 2,
                 "number lr, number beta1, number beta2, number eps, number weight_decay, bool decoupled");
  lk_adam_settings settings = {in[0].number, in[1].number, in[2].number,
                               in[3].number, in[4].number, in[5].flag};
  BIND_CALL(L, "step", lk_optimizer_step_adam(check(L, "step"), &settings));
  return 0;
}

static int zero_grad(lua_State *L) {
  BIND_CALL(L, "zero_grad", lk_optimizer_zero_grad(check(L, "zero_grad")));
  return 0;
}

static int64_t check_parameter(lua_State *L, const char *name, int64_t index) {
  const optimizer_object *object = bind_check_object(L, 1, &optimizer_class, name);
  if (index < 0 || index >= object->count)
    bind_error(L, name, "there is no parameter %lld", lk_ordinal(index));
  return index;
}

/* Returns the step count and the two moments, of which either may be false. */
static int get_state(lua_State *L) {
  BIND_ARGUMENTS(L, "state_dict", 2, "index parameter");
  lk_tensor_list *moments = bind_new_list(L);
  BIND_CALL(L, "state_dict", lk_tensor_list_new(2, moments));
  lk_optimizer_state state =
      lk_optimizer_get_state(check(L, "state_dict"), check_parameter(L, "state_dict", in[0].index));
  for (int i = 0; i < 2; i++) {
    if (state.moment[i]) BIND_CALL(L, "state_dict", lk_clone(state.moment[i], &moments->items[i]));
  }
  lua_pushinteger(L, state.steps);
  bind_push_list(L, moments, 0);
  return 2;
}

static int set_state(lua_State *L) {
  const char *name = "load_state_dict";
  BIND_ARGUMENTS(L, name, 2, "index parameter, integer step, tensor? first, tensor? second");
  lk_optimizer_state state = {in[1].integer, {in[2].tensor, in[3].tensor}};
  BIND_CALL(L, name, lk_optimizer_set_state(check(L, name), check_parameter(L, name, in[0].index), &state));
  return 0;
}

void bind_open_optimizers(lua_State *L) {
  static const luaL_Reg methods[] = {{"check", check_reduced},
                                     {"sgd", sgd},
                                     {"adam", adam},
                                     {"zero_grad", zero_grad},
                                     {"get_state", get_state},
                                     {"set_state", set_state},
                                     {NULL, NULL}};
  bind_define_class_with_methods(L, &optimizer_class, methods);
  static const luaL_Reg functions[] = {{"optimizer", create},
                                       {"check_reduced", check_parameter_reduced},
                                       {"is_unreduced", is_unreduced},
                                       {"has_loose_gradient", has_loose_gradient},
                                       {"mark_unreduced", mark_unreduced},
                                       {NULL, NULL}};
  luaL_setfuncs(L, functions, 0);
}
