/* The control thread's round: it answers questions about this rank, and reports a wait that is slow. */
#pragma once

#include "base/text.h"

/* The embedder says where its script is, on the control thread and within a fraction of a second. Once this
 * has returned, the previous locator is not running. */
void lk_watch_set_locator(void (*locate)(lk_text *place));
/* Calls it, from any thread but the script's. */
void lk_watch_locate_script(lk_text *place);
/* Asks every rank to renew its facts. */
void lk_watch_ask(void);
void lk_watch_tick(void);
