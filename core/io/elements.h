/* These functions present a tensor's elements as a stream of bytes, wherever the tensor is. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files hold elements as they are in memory");

enum {
  LK_ELEMENTS_PIECE = 1 << 23, /* bytes that pass through the host at a time, for a GPU */
  LK_DIGEST_BYTES = 32,
};

typedef lk_status (*lk_byte_sink)(void *sink, const void *bytes, size_t count);

/* Passes the elements on in row-major order. */
lk_status lk_elements_pour(lk_tensor *tensor, lk_byte_sink take, void *sink);

/* Computes the SHA-256 of the elements. */
lk_status lk_elements_digest(lk_tensor *tensor, uint8_t digest[LK_DIGEST_BYTES]);

LK_END_C
