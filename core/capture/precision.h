/* A graph keeps the precision that its kernels were captured with. So a capture that reads or sets the
 * precision of float32 fits only while that is as it was at the start, and its replays leave it as it was at
 * the end. */
#pragma once

#include "device/libraries.h"

LK_BEGIN_C

lk_status lk_precision_get(lk_library library, lk_precision *out);
lk_status lk_precision_set(lk_library library, lk_precision precision);

LK_END_C
