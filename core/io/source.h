/* A source is a regular file that is open for reading. Messages call it "it", so the caller must put its path
 * in front. */
#pragma once

#include "base/status.h"

#include <stddef.h>

LK_BEGIN_C

/* Rejects what a file holds. */
#define LK_EXPECT(condition, ...)                               \
  do {                                                          \
    if (!(condition)) return LK_FAIL(LK_ERROR_IO, __VA_ARGS__); \
  } while (0)

typedef struct lk_source {
  int fd;
  long long size; /* when it was opened */
  /* This is set in place of `fd` for a file inside another, which must then be read in order. */
  lk_status (*read)(void *context, long long offset, void *buffer, size_t bytes);
  void *context;
} lk_source;

/* Unlike the other messages, this function's does name the path. */
lk_status lk_source_open(const char *path, lk_source *out);
lk_status lk_source_read(const lk_source *source, long long offset, void *buffer, size_t bytes);
void lk_source_close(lk_source *source);

/* Declares a source that is closed when its block ends. */
#define LK_AUTO_SOURCE(name) __attribute__((cleanup(lk_source_close))) lk_source name = {.fd = -1}

LK_END_C
