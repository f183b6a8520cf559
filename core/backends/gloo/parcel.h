/* A parcel is a transfer with buffers of its own, so that the script can give up on one that Gloo never
 * returns from. */
#pragma once

#include "backends/gloo/mesh.h"
#include "comm/transport.h"

typedef struct lk_parcel {
  lk_collective_kind kind;
  lk_reduce_op op;
  lk_dtype dtype;
  int root, self, size;
  /* These are each member's bytes of a joined buffer, or of the work of a reduction. */
  int64_t parts[LK_MAX_RANKS];
  int64_t input_bytes, output_bytes;
  char *input, *output;

  bool awaited, done; /* The lock of its connection guards these. */
  struct lk_parcel *next;
} lk_parcel;

lk_status lk_parcel_pack(const lk_communicator *communicator, const lk_transfer *transfer, lk_parcel **out);
/* Blocks until `output` is complete. */
lk_status lk_parcel_carry(lk_parcel *parcel, lk_mesh *mesh);
void lk_parcel_free(lk_parcel *parcel);
