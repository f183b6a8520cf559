/* These functions read a file or a pipe from start to end through zlib, whether or not it is gzipped. */
#pragma once

#include "base/status.h"

#include <zlib.h>

/* A failure's message names the path. The caller closes the file with gzclose(). */
lk_status lk_gzip_open(const char *path, gzFile *out);

/* Fails if a read has failed. Reading to the end has verified gzip's checksum. */
lk_status lk_gzip_check(gzFile file);
