#include "base/hash.h"
#include "device/table.h"
#include "tensor/layout.h"

#include <string.h>

/* This hashes eight bytes at a time, since it may cover a whole model at every step. Each round is
 * one-to-one, so a change to a single word always shows. */
lk_status lk_tensor_fingerprint(lk_tensor *tensor, uint64_t *out) {
  size_t bytes = lk_tensor_bytes(tensor);
  LK_AUTO_FREE char *copy = NULL;
  if (!tensor->storage->device->table->host_memory || !lk_tensor_is_contiguous(tensor)) {
    LK_TRY(LK_NEW(copy, bytes));
    LK_TRY(lk_tensor_read(tensor, copy));
  }
  const char *data = copy || bytes == 0 ? copy : lk_tensor_data(tensor);
  uint64_t digest = LK_HASH_START, word = 0;
  size_t done = 0;
  for (; done + sizeof word <= bytes; done += sizeof word) {
    memcpy(&word, data + done, sizeof word);
    digest = (digest ^ word) * UINT64_C(0x9e3779b97f4a7c15);
    digest ^= digest >> 32;
  }
  *out = done < bytes ? lk_hash_add(digest, data + done, bytes - done) : digest;
  return LK_OK;
}
