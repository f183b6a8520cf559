/* Tells the reducer which batch the coming means are for, so that it can weigh them. */
#include "bind/dist/dist.h"

#include "ddp/means.h"

#include <stdio.h>

/* set_batch_share(rows, is_uneven, allows_uneven, loader) describes this rank's part of the batch. It is
 * called with no arguments for a batch that came from no Loader. */
static int set_batch_share(lua_State *L) {
  lk_batch_share share = {luaL_optinteger(L, 1, 0), lua_toboolean(L, 2),
                          .allows_uneven = lua_toboolean(L, 3)};
  snprintf(share.loader.text, sizeof share.loader.text, "%s", luaL_optstring(L, 4, ""));
  lk_means_set_batch(&share);
  return 0;
}

static int swap_windows(lua_State *L) {
  (void)L;
  lk_means_swap_windows();
  return 0;
}

void bind_open_means(lua_State *L) {
  static const luaL_Reg functions[] = {
      {"set_batch_share", set_batch_share}, {"swap_windows", swap_windows}, {NULL, NULL}};
  luaL_setfuncs(L, functions, 0);
}
