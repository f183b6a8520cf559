/* A file or a pipe that is read from start to end through zlib, whether or not it is gzipped. */
#pragma once

#include "base/status.h"

#include <zlib.h>

/* Its message names the path. The file is given to gzclose(). */
lk_status lk_gzip_open(const char *path, gzFile *out);

/* Fails if a read has. Reading to the end has verified gzip's checksum. */
lk_status lk_gzip_check(gzFile file);
