/* Waits are safe points. Another thread asks for the script's attention, and the wait that it is in, or the
 * next one, calls the embedder, who may run more of the script there. */
#pragma once

#include "base/status.h"

#include <stdbool.h>

/* It fails to end a wait for a device. A wait for the other ranks ends only by lk_job_cancel. */
typedef lk_status (*lk_attendant)(void);
void lk_attention_set_attendant(lk_attendant given);

/* From any thread. */
void lk_attention_request(void);
bool lk_attention_is_requested(void);
void lk_attention_clear(void);

/* On the script's thread, with no lock held. */
lk_status lk_attention_give(void);
