/* A tensor is a strided view of a storage, with a dtype. Both are counted references.
 *
 * A storage is a run of bytes on one device (tensor/storage.h). Its version counts the writes to it.
 * A layout is a shape with its strides and an offset (tensor/layout.h).
 * A tensor is dense, or contiguous, if its elements lie in row-major order with no gaps.
 * An alias is another tensor on the same storage, with no history. A view is an alias that autograd follows.
 * A dtype's widened form is the one that its arithmetic runs in (tensor/dtype.h).
 *
 * The invariant is that every element of a layout lies within its storage, which the tensor keeps alive.
 * Arguments are borrowed and results are owned. Making a tensor may run finalizers (base/embedder.h). */
#pragma once

#include "device/device.h"
#include "tensor/dtype.h"
#include "tensor/shape.h"

LK_BEGIN_C

typedef struct lk_tensor lk_tensor;

/* Makes a contiguous tensor whose contents are unspecified. */
lk_status lk_tensor_new(const lk_shape *shape, lk_dtype dtype, lk_device *device, lk_tensor **out);
/* Both accept NULL. */
lk_tensor *lk_tensor_retain(lk_tensor *tensor);
void lk_tensor_release(lk_tensor *tensor);

const lk_shape *lk_tensor_shape(const lk_tensor *tensor);
lk_dtype lk_tensor_dtype(const lk_tensor *tensor);
lk_device *lk_tensor_device(const lk_tensor *tensor);
int64_t lk_tensor_numel(const lk_tensor *tensor);
bool lk_tensor_is_contiguous(const lk_tensor *tensor);

/* These two copy the elements, in row-major order, to or from host memory. Reading waits for the device. */
lk_status lk_tensor_read(lk_tensor *tensor, void *host);
lk_status lk_tensor_write(lk_tensor *tensor, const void *host);
lk_status lk_tensor_item(lk_tensor *tensor, lk_scalar *out);
/* Hashes the elements' bytes, so that tensors in different processes can be compared. */
lk_status lk_tensor_fingerprint(lk_tensor *tensor, uint64_t *out);

/* Releases a local tensor when its block ends. */
#define LK_AUTO __attribute__((cleanup(lk_tensor_clear)))
static inline void lk_tensor_clear(lk_tensor **tensor) {
  lk_tensor_release(*tensor);
  *tensor = NULL;
}

/* Moves a reference, releasing the one that `to` held. `return lk_tensor_move(&y, out)` hands a result over,
 * so a result's variable must hold NULL or a tensor that the call may replace. */
static inline lk_status lk_tensor_move(lk_tensor **from, lk_tensor **to) {
  lk_tensor_release(*to);
  *to = *from;
  *from = NULL;
  return LK_OK;
}

/* Hands over another reference to a tensor. */
static inline lk_status lk_tensor_share(lk_tensor *tensor, lk_tensor **to) {
  lk_tensor *shared = lk_tensor_retain(tensor);
  return lk_tensor_move(&shared, to);
}

/* A list owns its entries, which may be NULL. */
typedef struct lk_tensor_list {
  lk_tensor **items;
  int64_t count;
} lk_tensor_list;

lk_status lk_tensor_list_new(int64_t count, lk_tensor_list *out);
void lk_tensor_list_clear(lk_tensor_list *list);
#define LK_AUTO_LIST __attribute__((cleanup(lk_tensor_list_clear)))

/* An operand is a tensor or, when `tensor` is NULL, a number. */
typedef struct lk_operand {
  lk_tensor *tensor;
  lk_scalar number;
} lk_operand;

#define LK_TENSOR(x) ((lk_operand){.tensor = (x)})
#define LK_NUMBER(scalar) ((lk_operand){.number = (scalar)})
#define LK_REAL(value) LK_NUMBER(lk_scalar_real(value))
#define LK_INTEGER(value) LK_NUMBER(lk_scalar_integer(value))

LK_END_C
