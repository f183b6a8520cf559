/* Lets the ranks compare their first inputs, and their loaders' settings. */
#include "bind/dist/dist.h"

#include "world/notice.h"

/* Tells whether all ranks have the same value. One all-reduce finds its minimum and maximum, which are equal
 * only then. */
static lk_status compare_on_all(lk_group *group, int64_t value, bool *is_equal) {
  int64_t bounds[2] = {value, ~value};
  LK_AUTO lk_tensor *shared = NULL;
  LK_TRY(lk_tensor_new(&(lk_shape){1, {2}}, LK_INT64, lk_device_cpu(), &shared));
  LK_TRY(lk_tensor_write(shared, bounds));
  lk_request request = {.kind = LK_ALL_REDUCE,
                        .tensor = shared,
                        .op = LK_MIN_OP,
                        .is_unasked = true,
                        .purpose = "DDP, comparing the ranks' first inputs"};
  LK_TRY(lk_collective(group, &request, NULL));
  LK_TRY(lk_tensor_read(shared, bounds));
  *is_equal = bounds[0] == ~bounds[1];
  return LK_OK;
}

/* is_equal_on_all(group, integer) is collective. */
static int is_equal_on_all(lua_State *L) {
  lk_group *group = bind_check_group(L, 1, "DDP");
  int64_t value = luaL_checkinteger(L, 2);
  bool is_equal = false;
  BIND_CALL(L, "DDP", compare_on_all(group, value, &is_equal));
  lua_pushboolean(L, is_equal);
  return 1;
}

static int post_notice(lua_State *L) {
  const char *line = luaL_checkstring(L, 1);
  BIND_CALL(L, "epoch", lk_notice_post(line));
  return 0;
}

static int notice_of(lua_State *L) {
  int rank = (int)luaL_checkinteger(L, 1);
  const char *line = NULL;
  BIND_CALL(L, "epoch", lk_notice_of(rank, &line));
  lua_pushstring(L, line);
  return 1;
}

void bind_open_agreement(lua_State *L) {
  static const luaL_Reg functions[] = {{"is_equal_on_all", is_equal_on_all},
                                       {"post_notice", post_notice},
                                       {"notice_of", notice_of},
                                       {NULL, NULL}};
  luaL_setfuncs(L, functions, 0);
}
