/* A safepoint is a place where the script's thread can run the embedder's handler (base/embedder.h), which
 * may run more script code. Every wait for other ranks or for a device is one, and the embedder may add its
 * own. Another thread requests a safepoint, and the script's thread calls the handler in its current or its
 * next one. */
#pragma once

#include "base/status.h"

#include <stdbool.h>

/* Any thread may call these three. */
void lk_safepoint_request(void);
bool lk_safepoint_is_requested(void);
void lk_safepoint_clear(void);

/* Calls the handler if a safepoint is requested. Call it on the script's thread, with no lock held. */
lk_status lk_safepoint_run(void);
