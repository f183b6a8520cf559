/* Refuses memory on demand: to Lockstep's own C code, tensors included, or to Lua. Other libraries are
 * served as usual, since some of them abort. support/native.lua loads it. */
#include <lauxlib.h>
#include <lua.h>

#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

typedef enum pool { HEAP, LUA, NONE } pool;

static _Atomic pool scarce = NONE;
static _Atomic long long requests, refusals, first_refused, most_refused;

static bool refuses(pool asked) {
  if (scarce != asked || ++requests < first_refused || refusals >= most_refused) return false;
  refusals++;
  errno = ENOMEM;
  return true;
}

static bool is_lockstep(const void *code) {
  Dl_info place;
  const char *file = dladdr(code, &place) ? strrchr(place.dli_fname, '/') : NULL;
  return file && (strstr(file, "/liblockstep") || strcmp(file, "/core.so") == 0);
}

#define STAND_IN(function, refusal, ...)                                                             \
  static __typeof__(function) *real;                                                                 \
  if (!real) real = (__typeof__(function) *)dlsym(RTLD_NEXT, #function);                             \
  if (scarce == HEAP && is_lockstep(__builtin_return_address(0)) && refuses(HEAP)) return (refusal); \
  return real(__VA_ARGS__)

void *malloc(size_t bytes) { STAND_IN(malloc, NULL, bytes); }

void *calloc(size_t count, size_t size) { STAND_IN(calloc, NULL, count, size); }

void *realloc(void *block, size_t bytes) { STAND_IN(realloc, NULL, block, bytes); }

void *reallocarray(void *block, size_t count, size_t size) {
  STAND_IN(reallocarray, NULL, block, count, size);
}

void *aligned_alloc(size_t alignment, size_t bytes) { STAND_IN(aligned_alloc, NULL, alignment, bytes); }

int posix_memalign(void **out, size_t alignment, size_t bytes) {
  STAND_IN(posix_memalign, ENOMEM, out, alignment, bytes);
}

char *strdup(const char *text) { STAND_IN(strdup, NULL, text); }

static lua_Alloc lua_allocator;

/* Lua counts on a block that shrinks. Without a block, `old_size` holds a type. */
static void *allocate_for_lua(void *data, void *block, size_t old_size, size_t new_size) {
  if (new_size > (block ? old_size : 0) && refuses(LUA)) return NULL;
  return lua_allocator(data, block, old_size, new_size);
}

/* begin(pool, first, count) refuses that many requests, from the first-th on. */
static int begin(lua_State *L) {
  pool chosen = (pool)luaL_checkoption(L, 1, NULL, (const char *[]){"heap", "lua", NULL});
  first_refused = luaL_checkinteger(L, 2);
  most_refused = luaL_checkinteger(L, 3);
  requests = refusals = 0;
  scarce = chosen;
  return 0;
}

/* Returns how many were refused. */
static int finish(lua_State *L) {
  scarce = NONE;
  lua_pushinteger(L, refusals);
  return 1;
}

int luaopen_scarcity(lua_State *L) {
  static const luaL_Reg functions[] = {{"begin", begin}, {"finish", finish}, {NULL, NULL}};
  void *data = NULL;
  lua_allocator = lua_getallocf(L, &data);
  lua_setallocf(L, allocate_for_lua, data);
  luaL_newlib(L, functions);
  return 1;
}
