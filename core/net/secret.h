/* A job's hosts prove to each other that they have one secret. It is LOCKSTEP_TOKEN or, where that is not
 * set, the contents of ~/.lockstep/token. That file is made on first use, so hosts that share a home need no
 * set-up. */
#pragma once

#include "net/socket.h"

#include <stddef.h>
#include <stdint.h>

#define LK_TOKEN_VARIABLE "LOCKSTEP_TOKEN"

/* Gives a new string, for a socket at that address. It fails if the address lies beyond loopback and there
 * can be no secret. Otherwise the string may be empty: a Unix socket knows its peer's user and so uses only
 * the variable, and loopback does without the file where there is no home to keep it in. */
lk_status lk_secret_for(const lk_address *address, char **out);

/* Adds to the thread's message where this process's secret comes from, and how hosts get the same one. */
void lk_secret_advise(const lk_address *address);

/* A proof is an HMAC-SHA256, or a random challenge of the same size. */
typedef struct lk_proof {
  uint8_t bytes[32];
} lk_proof;

lk_proof lk_secret_sign(const char *secret, const void *claim, size_t length);
/* The comparison takes the same time wherever the proofs differ. */
bool lk_proofs_match(lk_proof a, lk_proof b);
