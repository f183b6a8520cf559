/* The `lockstep` program makes a Lua state, finds the library beside itself, and calls lockstep.cli. */
#include <lauxlib.h>
#include <lua.h>
#include <lualib.h>

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Pushes the folder above the one that holds this program. */
static void push_prefix(lua_State *L) {
  char path[PATH_MAX];
  ssize_t length = readlink("/proc/self/exe", path, sizeof path - 1);
  if (length < 0) luaL_error(L, "cannot find this program's own path in /proc");
  path[length < 0 ? 0 : length] = '\0';
  for (int level = 0; level < 2; level++) {
    char *slash = strrchr(path, '/');
    if (slash) *slash = '\0';
  }
  lua_pushstring(L, path);
}

#ifdef LK_ARGPARSE_FOLDER
static const char last_resort[] = ";" LK_ARGPARSE_FOLDER "/?.lua";
#else
static const char last_resort[] = "";
#endif

static void extend_search_path(lua_State *L, const char *field, const char *prefix, const char *first,
                               const char *last) {
  lua_getglobal(L, "package");
  luaL_gsub(L, first, "PREFIX", prefix);
  lua_getfield(L, -2, field);
  lua_pushstring(L, last);
  lua_concat(L, 3);
  lua_setfield(L, -2, field);
  lua_pop(L, 1);
}

static int run(lua_State *L) {
  char **arguments = lua_touserdata(L, 1);
  luaL_openlibs(L);
  push_prefix(L);
  const char *prefix = lua_tostring(L, -1);
  if (strpbrk(prefix, ";?"))
    luaL_error(L, "Lua cannot search a path that holds ';' or '?', so move Lockstep out of %s", prefix);
  extend_search_path(L, "path", prefix, "PREFIX/share/lua/5.4/?.lua;PREFIX/share/lua/5.4/?/init.lua;",
                     last_resort);
  extend_search_path(L, "cpath", prefix, "PREFIX/lib/lua/5.4/?.so;", "");

  lua_getglobal(L, "require");
  lua_pushliteral(L, "lockstep.cli");
  lua_call(L, 1, 1);
  lua_newtable(L);
  for (int i = 1; arguments[0] && arguments[i]; i++) {
    lua_pushstring(L, arguments[i]);
    lua_rawseti(L, -2, i);
  }
  lua_call(L, 1, 1);
  return 1;
}

static void report(const char *problem) {
  fprintf(stderr, "lockstep: %s\n", problem);
  if (strstr(problem, "module '"))
    fputs("`lockstep doctor` says what is missing, and how to get it.\n", stderr);
}

int main(int count, char **arguments) {
  (void)count;
  /* A standard stream that is closed would lend its number to the next file, and output would be written
   * there. */
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++) {
    if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0) return 1;
  }
  lua_State *L = luaL_newstate();
  if (!L) {
    fputs("lockstep: out of memory\n", stderr);
    return 1;
  }
  /* Most tensors die young, and the allocator relies on a cheap collection that finds them. */
  lua_gc(L, LUA_GCGEN, 0, 0);
  lua_pushcfunction(L, run);
  lua_pushlightuserdata(L, arguments);
  int status = 1;
  if (lua_pcall(L, 1, 1, 0) == LUA_OK)
    status = (int)lua_tointeger(L, -1);
  else
    report(lua_isstring(L, -1) ? lua_tostring(L, -1) : "failed");
  lua_close(L);
  return status;
}
