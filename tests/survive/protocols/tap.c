/* Damages what Lockstep sends, and writes bytes of a script's choosing to its sockets.
 * support/native.lua loads it. */
#include <lauxlib.h>
#include <lua.h>

#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

static _Atomic uint64_t state, one_in, spared_bytes, damaged;
static atomic_int last_connected = -1;
static atomic_bool may_connect = true;

/* SplitMix64 */
static uint64_t draw(uint64_t bound) {
  uint64_t z = state += 0x9e3779b97f4a7c15;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  return (z ^ (z >> 31)) % bound;
}

/* Most fields that matter are small integers near the start. */
static void damage(char *bytes, size_t count) {
  static const int32_t numbers[] = {0,   1,   2,       3,  4,  5,         12,       13,
                                    255, 256, 1 << 20, -1, -2, INT32_MAX, INT32_MIN};
  size_t at = draw(draw(4) > 0 && count > 80 ? 80 : count);
  if (draw(3) > 0 && at / 4 * 4 + 4 <= count)
    memcpy(bytes + at / 4 * 4, &numbers[draw(sizeof numbers / sizeof *numbers)], 4);
  else
    bytes[at] = (char)(bytes[at] ^ (1 << draw(8)));
  damaged++;
}

static bool is_lockstep(const void *code) {
  Dl_info place;
  return dladdr(code, &place) && strstr(place.dli_fname, "/liblockstep-runtime.so");
}

static bool is_tcp(int fd) {
  int domain = AF_UNIX;
  getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &(socklen_t){sizeof domain});
  return domain != AF_UNIX;
}

static ssize_t really_send(int fd, const void *bytes, size_t count, int flags) {
  return sendto(fd, bytes, count, flags, NULL, 0);
}

ssize_t send(int fd, const void *bytes, size_t count, int flags) {
  /* A launcher runs no script. Its orders are the only single bytes that are sent without waiting. */
  const char *orders = count == 1 && flags & MSG_DONTWAIT ? getenv("LOCKSTEP_TEST_ORDERS") : NULL;
  if (orders) return really_send(fd, orders, strlen(orders), flags) < 0 ? -1 : 1;

  size_t spared = spared_bytes, odds = one_in;
  if (odds == 0 || count <= spared || !is_tcp(fd) || !is_lockstep(__builtin_return_address(0)) || draw(odds))
    return really_send(fd, bytes, count, flags);
  char *copy = malloc(count);
  if (!copy) abort();
  damage((char *)memcpy(copy, bytes, count) + spared, count - spared);
  ssize_t sent = really_send(fd, copy, count, flags);
  free(copy);
  return sent;
}

int connect(int fd, __CONST_SOCKADDR_ARG address, socklen_t length) {
  if (!may_connect) {
    errno = EACCES;
    return -1;
  }
  last_connected = fd;
  return ((__typeof__(connect) *)dlsym(RTLD_NEXT, "connect"))(fd, address, length);
}

/* garble(seed, one_in, spared_bytes) damages one in so many sends over TCP, or none for 0, and never their
 * first bytes. Returns how many have been damaged so far. */
static int garble(lua_State *L) {
  state = (uint64_t)luaL_checkinteger(L, 1);
  spared_bytes = (uint64_t)luaL_optinteger(L, 3, 0);
  one_in = (uint64_t)luaL_checkinteger(L, 2);
  lua_pushinteger(L, (lua_Integer)damaged);
  return 1;
}

/* For where what is damaged may be an address. */
static int forbid_connections(lua_State *L) {
  (void)L;
  may_connect = false;
  return 0;
}

/* write(bytes, fd) writes to that socket, or else to the one that was connected last. */
static int write_raw(lua_State *L) {
  size_t count = 0;
  const char *bytes = luaL_checklstring(L, 1, &count);
  really_send((int)luaL_optinteger(L, 2, last_connected), bytes, count, MSG_NOSIGNAL);
  return 0;
}

int luaopen_tap(lua_State *L) {
  static const luaL_Reg functions[] = {
      {"garble", garble}, {"forbid_connections", forbid_connections}, {"write", write_raw}, {NULL, NULL}};
  luaL_newlib(L, functions);
  return 1;
}
