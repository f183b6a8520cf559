#include "runtime.h"

#include <dnnl.h>
#include <gnu/libc-version.h>
#include <jansson.h>
#include <stdio.h>
#include <uv.h>
#include <zlib.h>

#ifdef __clang__
#define COMPILER __VERSION__
#else
#define COMPILER "GCC " __VERSION__
#endif

const char *lk_version(void) { return LK_VERSION; }

const char *lk_compiler_version(void) { return COMPILER; }

const char *lk_library_versions(void) {
  static char text[256];
  const dnnl_version_t *onednn = dnnl_version();
  snprintf(text, sizeof text, "oneDNN %d.%d.%d, libuv %s, Jansson %s, zlib %s, glibc %s", onednn->major,
           onednn->minor, onednn->patch, uv_version_string(), jansson_version_str(), zlibVersion(),
           gnu_get_libc_version());
  return text;
}
