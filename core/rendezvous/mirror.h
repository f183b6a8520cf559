/* Copies an update from a rank of another host into this host's memory. No byte of it is trusted: a rank can
 * write only its own rows and status, and only values that a rank of this host could have written. */
#pragma once

#include "net/wire.h"
#include "rendezvous/protocol.h"

typedef enum lk_receipt {
  LK_MIRRORED,
  LK_TOO_EARLY, /* The update is about a group that this rank has yet to make. */
  LK_DAMAGED,
  LK_LAST,
} lk_receipt;

lk_receipt lk_mirror(int rank, const lk_frame *frame);
