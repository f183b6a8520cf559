/* This reads a whole file of text, which may be gzipped or a pipe. */
#pragma once

#include "base/status.h"

#include <stddef.h>

LK_BEGIN_C

/* Gives the text without its byte-order mark, to be given to free(). UTF-16 that has a mark becomes UTF-8,
 * and any other bytes stay as they are. */
lk_status lk_text_file_read(const char *path, char **text, size_t *length);

LK_END_C
