/* To Gloo, every peer seems to have hung up just as it connected. support/native.lua loads it. */
#include <dlfcn.h>
#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int getpeername(int fd, __SOCKADDR_ARG address, socklen_t *length) {
  Dl_info caller;
  if (!dladdr(__builtin_return_address(0), &caller) || !strstr(caller.dli_fname, "gloo"))
    return (int)syscall(SYS_getpeername, fd, address, length);
  errno = ENOTCONN;
  return -1;
}
