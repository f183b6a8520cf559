/* Files that are taken for data because any bytes would do, as they would for text or bare token ids. */
#pragma once

#include "base/status.h"

#include <stddef.h>

LK_BEGIN_C

enum { LK_SIGNATURE_BYTES = 32 };

/* Fails if a file that begins with these bytes is an archive, is compressed, or only stands for the real
 * file. The message calls the file "it", and gives the remedy. */
lk_status lk_signature_refuse_wrapped(const void *start, size_t bytes);

LK_END_C
