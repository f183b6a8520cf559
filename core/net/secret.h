/* The secret that a job's hosts prove to each other. It is LOCKSTEP_TOKEN or, where that is not set, the
 * contents of ~/.lockstep/token. That file is made on first use, so hosts that share a home need no set-up.
 */
#pragma once

#include "net/socket.h"

#define LK_TOKEN_VARIABLE "LOCKSTEP_TOKEN"

/* Gives a new string, for a socket at that address. It fails if the address lies beyond loopback and there
 * can be no secret. Otherwise the string may be empty: a Unix socket knows its peer's user and so uses only
 * the variable, and loopback does without the file where there is no home to keep it in. */
lk_status lk_secret_for(const lk_address *address, char **out);

/* Adds to the thread's message where this process's secret comes from, and how hosts get the same one. */
void lk_secret_advise(const lk_address *address);
