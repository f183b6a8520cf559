/* Binds batch normalisation, which has too many arguments for an op's signature. nn/normalise.lua calls it.
 */
#include "bind/interrupt.h"
#include "bind/tensor/tensor.h"

#include "ops/batch_norm.h"
#include "ops/channel.h"

enum {
  INPUT = 1,
  NAME,
  RUNNING_MEAN,
  RUNNING_VAR,
  WEIGHT,
  BIAS,
  BATCHES,
  MOMENTUM,
  EPS,
  TRAINING,
  OWN_SUMMARY,
  SUMMARIES
};

static lk_tensor *optional_tensor(lua_State *L, int index, const char *name) {
  return lua_toboolean(L, index) ? bind_check_tensor(L, index, name) : NULL;
}

static int call(lua_State *L, bool only_summarises) {
  lua_settop(L, SUMMARIES);
  const char *name = luaL_checkstring(L, NAME);
  bind_call noted = bind_begin_call(L);
  lk_tensor *x = bind_check_tensor(L, INPUT, name), *momentum = bind_test_tensor(L, MOMENTUM, name);
  lk_batch_norm_options options = {.running_mean = optional_tensor(L, RUNNING_MEAN, name),
                                   .running_var = optional_tensor(L, RUNNING_VAR, name),
                                   .weight = optional_tensor(L, WEIGHT, name),
                                   .bias = optional_tensor(L, BIAS, name),
                                   .batches = optional_tensor(L, BATCHES, name),
                                   .momentum = momentum ? LK_TENSOR(momentum)
                                                        : LK_REAL(luaL_checknumber(L, MOMENTUM)),
                                   .eps = luaL_checknumber(L, EPS),
                                   .training = lua_toboolean(L, TRAINING),
                                   .own_summary = optional_tensor(L, OWN_SUMMARY, name),
                                   .summaries = optional_tensor(L, SUMMARIES, name)};
  lk_tensor **result = bind_new_handle(L);
  if (only_summarises) BIND_CALL(L, name, lk_batch_norm_check(x, &options));
  BIND_CALL(
      L, name,
      BIND_LONG(only_summarises ? lk_channel_summary(x, NULL, result) : lk_batch_norm(x, &options, result)));
  bind_end_call(L, name, &noted, result, 1);
  bind_finish_result(L, SUMMARIES + 1, SUMMARIES);
  return 1;
}

static int batch_norm(lua_State *L) { return call(L, false); }

/* This takes the same arguments, so that a wrong one is refused before the ranks gather their summaries. */
static int batch_norm_summary(lua_State *L) { return call(L, true); }

void bind_open_batch_norm(lua_State *L) {
  static const luaL_Reg functions[] = {
      {"batch_norm", batch_norm}, {"batch_norm_summary", batch_norm_summary}, {NULL, NULL}};
  luaL_setfuncs(L, functions, 0);
}
