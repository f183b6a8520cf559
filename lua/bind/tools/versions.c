/* Describes this build for `lockstep doctor`. */
#include "bind/tools/tools.h"

/* versions() returns Lua's own account of itself, the compiler, and the libraries. */
static int versions(lua_State *L) {
  lua_pushstring(L, lua_ident);
  lua_pushstring(L, lk_compiler_version());
  lua_pushstring(L, lk_library_versions());
  return 3;
}

void bind_open_versions(lua_State *L) {
  lua_pushcfunction(L, versions);
  lua_setfield(L, -2, "versions");
}
