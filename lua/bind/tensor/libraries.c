/* Binds the precision of NVIDIA's libraries, and the counts of the calls that they declined. */
#include "bind/tensor/tensor.h"

#include "capture/precision.h"

static const char *const libraries[] = {[LK_LIBRARY_BLAS] = "matmul", [LK_LIBRARY_DNN] = "convolution", NULL};
static const char *const precisions[] = {
    [LK_PRECISION_HIGHEST] = "highest", [LK_PRECISION_HIGH] = "high", [LK_PRECISION_MEDIUM] = "medium", NULL};

static int get_precision(lua_State *L) {
  lk_library library = (lk_library)luaL_checkoption(L, 1, NULL, libraries);
  lk_precision precision = LK_PRECISION_HIGHEST;
  BIND_CALL(L, "backends", lk_precision_get(library, &precision));
  lua_pushstring(L, precisions[precision]);
  return 1;
}

static int set_precision(lua_State *L) {
  lk_library library = (lk_library)luaL_checkoption(L, 1, NULL, libraries);
  lk_precision precision = (lk_precision)luaL_checkoption(L, 2, NULL, precisions);
  BIND_CALL(L, "backends", lk_precision_set(library, precision));
  return 0;
}

static int fallback_stats(lua_State *L) {
  lua_newtable(L);
  for (int library = 0; library < LK_LIBRARY_COUNT; library++) {
    lua_newtable(L);
    lua_pushinteger(L, lk_library_fallbacks[library].retried);
    lua_setfield(L, -2, "retried");
    lua_pushinteger(L, lk_library_fallbacks[library].plain);
    lua_setfield(L, -2, "plain");
    lua_setfield(L, -2, libraries[library]);
  }
  return 1;
}

void bind_open_libraries(lua_State *L) {
  static const luaL_Reg functions[] = {{"get_precision", get_precision},
                                       {"set_precision", set_precision},
                                       {"fallback_stats", fallback_stats},
                                       {NULL, NULL}};
  luaL_setfuncs(L, functions, 0);
}
