/* Gloo only moves the bytes. Each member reduces one part, as on shared memory and with the same code, so a
 * job gets the same bits however its ranks are spread over hosts. That sends as much as a ring would. */
#include "backends/gloo/parcel.h"

#include "backends/shm/shm.h"
#include "base/heap.h"

#include <string.h>

/* Below this total size, one exchange in which every member sums everything is faster. */
enum { SMALL_BYTES = 64 << 10 };

typedef struct lengths {
  int64_t of[LK_MAX_RANKS];
} lengths;

static lk_status allocate(int64_t bytes, char **out) {
  *out = malloc((size_t)bytes + 1); /* The extra byte avoids NULL, which Gloo refuses. */
  return *out ? LK_OK : LK_FAIL(LK_ERROR_MEMORY, "out of memory for a copy of %lld bytes", (long long)bytes);
}

static bool is_root(const lk_parcel *parcel) { return parcel->self == parcel->root; }

static void measure(lk_parcel *parcel, const lk_transfer *transfer) {
  int64_t element = lk_dtype_size(transfer->dtype), share = LK_CEIL_DIV(transfer->count, parcel->size),
          whole = 0;
  for (int member = 0; member < parcel->size; member++) {
    int64_t count = transfer->offsets ? transfer->offsets[member + 1] - transfer->offsets[member]
                                      : LK_MIN(share, transfer->count - whole / element);
    whole += parcel->parts[member] = count * element;
  }
  lk_collective_kind kind = parcel->kind;
  int64_t own = parcel->parts[parcel->self];
  parcel->input_bytes = kind == LK_ALL_GATHER || kind == LK_GATHER ? own : whole;
  parcel->output_bytes = kind == LK_SCATTER || kind == LK_REDUCE_SCATTER ? own : whole;
  if (kind == LK_BROADCAST && is_root(parcel)) parcel->output_bytes = 0;
  if ((kind == LK_BROADCAST || kind == LK_SCATTER) && !is_root(parcel)) parcel->input_bytes = 0;
  if ((kind == LK_REDUCE || kind == LK_GATHER) && !is_root(parcel)) parcel->output_bytes = 0;
}

void lk_parcel_free(lk_parcel *parcel) {
  free(parcel->input);
  free(parcel->output);
  free(parcel);
}

lk_status lk_parcel_pack(const lk_communicator *communicator, const lk_transfer *transfer, lk_parcel **out) {
  lk_parcel *parcel = NULL;
  LK_TRY(LK_NEW(parcel, 1));
  *parcel = (lk_parcel){transfer->kind, transfer->op,        transfer->dtype,
                        transfer->root, communicator->index, communicator->size};
  measure(parcel, transfer);
  if (allocate(parcel->input_bytes, &parcel->input) != LK_OK ||
      allocate(parcel->output_bytes, &parcel->output) != LK_OK) {
    lk_parcel_free(parcel);
    return LK_ERROR_MEMORY;
  }
  if (parcel->input_bytes) memcpy(parcel->input, transfer->input, (size_t)parcel->input_bytes);
  *out = parcel;
  return LK_OK;
}

static lengths from_each(const lk_parcel *parcel, int64_t bytes) {
  lengths result = {0};
  for (int member = 0; member < parcel->size; member++) result.of[member] = bytes;
  return result;
}

/* Sends each member its part of `joined`, and reduces the parts that come into `result`. */
static lk_status reduce_parts(const lk_parcel *parcel, lk_mesh *mesh, char *joined, const int64_t *parts,
                              char *result) {
  int64_t own = parts[parcel->self];
  LK_AUTO_FREE char *received = NULL;
  LK_TRY(allocate(own * parcel->size, &received));
  LK_TRY(lk_mesh_all_to_all(mesh, joined, parts, received, from_each(parcel, own).of));
  const void *sources[LK_MAX_RANKS];
  for (int member = 0; member < parcel->size; member++) sources[member] = received + member * own;
  lk_shm_combiner_for(parcel->dtype)(result, sources, parcel->size, own / lk_dtype_size(parcel->dtype),
                                     parcel->dtype, parcel->op);
  return LK_OK;
}

static lk_status reduce_whole(const lk_parcel *parcel, lk_mesh *mesh) {
  int64_t bytes = parcel->input_bytes;
  LK_AUTO_FREE char *copies = NULL;
  LK_TRY(allocate(bytes * parcel->size, &copies));
  for (int member = 0; member < parcel->size; member++)
    memcpy(copies + member * bytes, parcel->input, (size_t)bytes);
  return reduce_parts(parcel, mesh, copies, from_each(parcel, bytes).of, parcel->output);
}

/* A gather and a scatter are exchanges in which only the root receives, or sends. */
static lk_status exchange_with_root(const lk_parcel *parcel, lk_mesh *mesh, bool gathers) {
  lengths none = {0}, own = {0};
  own.of[parcel->root] = parcel->parts[parcel->self];
  const int64_t *all = is_root(parcel) ? parcel->parts : none.of;
  return lk_mesh_all_to_all(mesh, parcel->input, gathers ? own.of : all, parcel->output,
                            gathers ? all : own.of);
}

lk_status lk_parcel_carry(lk_parcel *parcel, lk_mesh *mesh) {
  lk_collective_kind kind = parcel->kind;
  if (kind == LK_ALL_REDUCE && parcel->input_bytes * parcel->size <= SMALL_BYTES)
    return reduce_whole(parcel, mesh);
  if (kind == LK_ALL_REDUCE || kind == LK_REDUCE) /* The reduced parts are still to be gathered. */
    LK_TRY(reduce_parts(parcel, mesh, parcel->input, parcel->parts, parcel->input));
  switch (kind) {
  case LK_ALL_REDUCE:
  case LK_ALL_GATHER: return lk_mesh_all_gather(mesh, parcel->input, parcel->output, parcel->parts);
  case LK_REDUCE:
  case LK_GATHER: return exchange_with_root(parcel, mesh, true);
  case LK_SCATTER: return exchange_with_root(parcel, mesh, false);
  case LK_REDUCE_SCATTER: return reduce_parts(parcel, mesh, parcel->input, parcel->parts, parcel->output);
  case LK_ALL_TO_ALL:
    return lk_mesh_all_to_all(mesh, parcel->input, parcel->parts, parcel->output, parcel->parts);
  default:
    return lk_mesh_broadcast(mesh, parcel->root, is_root(parcel) ? parcel->input : parcel->output,
                             parcel->input_bytes + parcel->output_bytes);
  }
}
