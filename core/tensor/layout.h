/* This header has the inside of a tensor, and the views that know nothing of autograd. Only the runtime uses
 * it. */
#pragma once

#include "base/heap.h"
#include "tensor/storage.h"
#include "tensor/tensor.h"

LK_BEGIN_C

/* Strides and the offset count elements, and are never negative. */
typedef struct lk_layout {
  lk_shape shape;
  int64_t stride[LK_MAX_DIMS];
  int64_t offset;
} lk_layout;

/* A history is what autograd records about a tensor. This layer only releases it. */
typedef struct lk_history {
  lk_counted *node; /* the lk_node that made it, or a leaf's own */
  int output;
  bool requires_grad;
  bool is_gradient;                      /* a node holds it, so a history of its own could make a cycle */
  bool is_saved;                         /* it counts among its storage's `savers` */
  bool untracked;                        /* a view made while gradients were off */
  uint64_t rewrites;                     /* the storage's count when `node` was set */
  lk_tensor *base;                       /* for a view, the tensor that is no view behind it */
  void (*on_release)(lk_tensor *tensor); /* set for the owner of a gradient (autograd/leaf.h) */
} lk_history;

struct lk_tensor {
  long references;
  lk_dtype dtype;
  bool wants_channels_last; /* Aliases inherit this. tensor/format.h says what it means. */
  int64_t numel;
  lk_storage *storage;
  lk_layout layout;
  lk_history history;
};

static inline void *lk_tensor_data(const lk_tensor *tensor) {
  return tensor->storage->data + tensor->layout.offset * lk_dtype_size(tensor->dtype);
}
static inline size_t lk_tensor_bytes(const lk_tensor *tensor) {
  return (size_t)(tensor->numel * lk_dtype_size(tensor->dtype));
}
static inline int lk_tensor_ndim(const lk_tensor *tensor) { return tensor->layout.shape.ndim; }
static inline int64_t lk_tensor_size(const lk_tensor *tensor, int dim) {
  return tensor->layout.shape.size[dim];
}

lk_layout lk_layout_contiguous(const lk_shape *shape);
/* Returns the layout that repeats `layout` to a shape that it expands to. */
lk_layout lk_layout_expand(const lk_layout *layout, const lk_shape *shape);
lk_layout lk_layout_narrow(const lk_layout *layout, int dim, int64_t first, int64_t length);
lk_layout lk_layout_permute(const lk_layout *layout, const int *order);
/* Lays out the same elements in the same order under another shape. It returns false if no strides can
 * express that. */
bool lk_layout_reshape(const lk_layout *layout, const lk_shape *shape, lk_layout *out);
/* Returns the number of storage elements from the first that it reaches to the last. */
int64_t lk_layout_span(const lk_layout *layout);
/* Returns whether several positions are one element, as after expand. */
bool lk_layout_repeats(const lk_layout *layout);

/* Makes a tensor with no history on a storage, which it retains. */
lk_status lk_tensor_on(lk_storage *storage, lk_dtype dtype, const lk_layout *layout, lk_tensor **out);
/* Does the same on another tensor's storage. */
lk_status lk_tensor_alias(const lk_tensor *tensor, lk_layout layout, lk_tensor **out);
lk_status lk_tensor_new_like(const lk_tensor *model, lk_tensor **out);

/* Gives `tensor` the memory, layout and dtype of a new tensor of its shape, which takes its storage. */
void lk_tensor_swap_data(lk_tensor *tensor, lk_tensor *fresh);

/* Returns whether the caller's reference is the only way to its dense memory, so that it may be overwritten
 * or kept. */
bool lk_tensor_is_exclusive(const lk_tensor *tensor);
/* Returns the same of a tensor that is dense in either format (tensor/format.h). */
bool lk_tensor_is_exclusive_as(const lk_tensor *tensor, bool channels_last);
lk_status lk_tensor_check_writable(const lk_tensor *tensor);
lk_status lk_tensor_check_same_device(const lk_tensor *a, const lk_tensor *b);
lk_status lk_tensor_check_floating(const lk_tensor *tensor);

LK_END_C
