/* Any bytes would pass for text or for bare token ids. A signature, which is a file's first bytes, shows when
 * the file is really something else. */
#pragma once

#include "base/status.h"

#include <stddef.h>

LK_BEGIN_C

enum { LK_SIGNATURE_BYTES = 32 };

/* Fails if a file that begins with these bytes is an archive, is compressed, or only stands for the real
 * file. The message calls the file "it", and gives the remedy. */
lk_status lk_signature_refuse_wrapped(const void *start, size_t bytes);

LK_END_C
