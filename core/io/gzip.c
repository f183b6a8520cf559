#include "io/gzip.h"

#include "io/source.h"

#include <errno.h>
#include <string.h>

lk_status lk_gzip_open(const char *path, gzFile *out) {
  *out = gzopen(path, "rbe");
  LK_EXPECT(*out, "cannot open %s: %s", path, strerror(errno));
  gzbuffer(*out, 1 << 17);
  return LK_OK;
}

lk_status lk_gzip_check(gzFile file) {
  int code = Z_OK;
  gzerror(file, &code);
  if (code == Z_OK) return LK_OK;
  if (code == Z_ERRNO) return LK_FAIL(LK_ERROR_IO, "%s", strerror(errno));
  return LK_FAIL(LK_ERROR_IO, "its gzip data is %s", code == Z_BUF_ERROR ? "truncated" : "damaged");
}
