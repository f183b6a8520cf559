/* Makes a terminal slow to change its modes, so that a spec can type in the meantime.
 * support/native.lua loads it. */
#include <dlfcn.h>
#include <termios.h>
#include <unistd.h>

int tcsetattr(int fd, int when, const struct termios *modes) {
  __typeof__(tcsetattr) *real = dlsym(RTLD_NEXT, "tcsetattr");
  usleep(200000);
  return real(fd, when, modes);
}
