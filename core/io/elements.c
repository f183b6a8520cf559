#include "io/elements.h"

#include "device/table.h"
#include "tensor/copy.h"
#include "tensor/layout.h"

#include <nettle/sha2.h>

lk_status lk_elements_pour(lk_tensor *tensor, lk_byte_sink take, void *sink) {
  if (tensor->numel == 0) return LK_OK;
  LK_AUTO lk_tensor *dense = NULL;
  LK_TRY(lk_tensor_dense(tensor, tensor->dtype, &dense));
  lk_device *device = lk_tensor_device(dense);
  const char *data = lk_tensor_data(dense);
  size_t bytes = lk_tensor_bytes(dense);
  if (device->table->host_memory) return take(sink, data, bytes);

  LK_AUTO_FREE char *piece = NULL;
  LK_TRY(LK_NEW(piece, LK_MIN(bytes, LK_ELEMENTS_PIECE)));
  for (size_t done = 0; done < bytes; done += LK_ELEMENTS_PIECE) {
    size_t count = LK_MIN(bytes - done, LK_ELEMENTS_PIECE);
    LK_TRY(lk_device_copy(lk_device_cpu(), piece, device, data + done, count));
    LK_TRY(take(sink, piece, count));
  }
  return LK_OK;
}

static lk_status add_to_digest(void *context, const void *bytes, size_t count) {
  sha256_update(context, count, bytes);
  return LK_OK;
}

lk_status lk_elements_digest(lk_tensor *tensor, uint8_t digest[LK_DIGEST_BYTES]) {
  struct sha256_ctx context;
  sha256_init(&context);
  LK_TRY(lk_elements_pour(tensor, add_to_digest, &context));
  sha256_digest(&context, LK_DIGEST_BYTES, digest);
  return LK_OK;
}
