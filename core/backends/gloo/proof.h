/* Gloo takes whoever connects to one of its listeners for the peer that it expects. So before a mesh carries
 * any tensor, each end of each connection proves that it has the job's secret. */
#pragma once

#include "backends/gloo/mesh.h"
#include "comm/board.h"

/* Every member must call this once the mesh is connected. */
lk_status lk_mesh_exchange_proofs(lk_mesh *mesh, const lk_board *board, const char *secret);
