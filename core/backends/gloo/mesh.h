/* A mesh is Gloo's connection between every two members. This header gives C three ways of moving bytes over
 * one. These calls block until the peers have made theirs and cannot be woken, and Gloo aborts the process if
 * sizes differ. */
#pragma once

#include "base/status.h"

#include <stddef.h>
#include <stdint.h>

LK_BEGIN_C

typedef struct lk_mesh lk_mesh;

/* Returns why Gloo has stopped for good, or NULL. Once it has, no call on any mesh will return. */
const char *lk_mesh_fault(void);

/* Listens at `host` for each other member, and writes an address for each member, all of one length. */
lk_status lk_mesh_open(const char *host, int index, int size, char *addresses, size_t capacity,
                       size_t *length, lk_mesh **out);
/* Connects to a member at the addresses that it wrote. Every member connects to the others in their order. */
lk_status lk_mesh_connect(lk_mesh *mesh, int member, const char *addresses, size_t length);

/* Lengths are in bytes, with one for each member. */
lk_status lk_mesh_broadcast(lk_mesh *mesh, int root, char *buffer, int64_t length);
lk_status lk_mesh_all_gather(lk_mesh *mesh, char *input, char *output, const int64_t *lengths);
lk_status lk_mesh_all_to_all(lk_mesh *mesh, char *input, const int64_t *sent, char *output,
                             const int64_t *received);

LK_END_C
