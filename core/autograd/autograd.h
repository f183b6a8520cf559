/* Reverse-mode differentiation. */
#pragma once

#include "base/scope.h"
#include "tensor/tensor.h"

LK_BEGIN_C

/* Ops record a graph unless the innermost scope of this key has the value 0. */
extern const char lk_grad_scope_key;
bool lk_grad_is_enabled(void);
#define LK_NO_GRAD() LK_SCOPE(&lk_grad_scope_key, 0)

bool lk_tensor_requires_grad(const lk_tensor *tensor);
lk_status lk_tensor_set_requires_grad(lk_tensor *tensor, bool required);
bool lk_tensor_is_leaf(const lk_tensor *tensor);
/* The op that made it, or NULL for a leaf. */
const char *lk_tensor_origin(const lk_tensor *tensor);
/* For a view, the tensor that is no view behind it, whose history an in-place change rewrites. Borrowed, or
 * NULL. */
lk_tensor *lk_tensor_base(const lk_tensor *tensor);
/* Rises with every in-place change to its storage. */
uint64_t lk_tensor_version(const lk_tensor *tensor);

/* Borrowed, or NULL. */
lk_tensor *lk_tensor_grad(const lk_tensor *tensor);
/* NULL drops the gradient. */
lk_status lk_tensor_set_grad(lk_tensor *tensor, lk_tensor *grad);
/* Keeps the gradient of a tensor that is no leaf. */
lk_status lk_tensor_retain_grad(lk_tensor *tensor);
/* Converts a leaf and its gradient in place, so that whoever holds it sees the change. */
lk_status lk_tensor_relocate(lk_tensor *leaf, lk_dtype dtype, lk_device *device);

/* Adds to the gradient of every leaf. `gradient` may be NULL when `output` has one element. */
lk_status lk_backward(lk_tensor *output, lk_tensor *gradient, bool retain_graph);
/* Returns the gradients of `inputs` instead, with NULL for one that `output` does not depend on. */
lk_status lk_gradients(lk_tensor *output, lk_tensor *gradient, bool retain_graph,
                       const lk_tensor_list *inputs, lk_tensor_list *out);

/* An alias with no history, for a backward to use later. */
lk_status lk_tensor_save(const lk_tensor *tensor, lk_tensor **out);
/* Before a write that no backward should see: gives the tensor memory of its own, if any of it has been saved
 * or its elements overlap. */
lk_status lk_tensor_spare_saved(lk_tensor *tensor);

/* Calls `body`, and keeps none of the tensors that it makes for backward, which calls it `again` instead.
 * That call finds the tensors that the first one wrote to as that one found them, and its own writes are
 * undone. The body must enable gradients, and repeat its random numbers. */
typedef lk_status (*lk_segment_body)(int64_t id, bool again);
lk_status lk_checkpoint(lk_segment_body body, int64_t id);
bool lk_checkpoint_is_running(void);
/* For each tensor that a body uses, so that backward can tell if it has changed or been replaced since. */
lk_status lk_checkpoint_note_read(const lk_tensor *tensor);

/* A hook sees a tensor's whole gradient, and may change it or set `replacement`. It sets `expired` to be
 * removed. */
typedef lk_status (*lk_hook_function)(int64_t id, lk_tensor *grad, lk_tensor **replacement, bool *expired);
/* `id` is the caller's name for the hook. */
lk_status lk_tensor_add_hook(lk_tensor *tensor, lk_hook_function call, int64_t id);

/* An op whose backward the caller supplies. */
typedef struct lk_function {
  const char *name;
  bool communicates; /* its backward may call a collective */
  int64_t id;
  /* Every gradient of a floating-point output is present, and may be overwritten. */
  lk_status (*backward)(int64_t id, const lk_tensor_list *grad_outputs, lk_tensor_list *grad_inputs,
                        bool last_use);
} lk_function;

/* Gives aliases of `outputs`, which were computed from `inputs` with gradients off, that lead back through
 * the function. Entries of either list may be NULL. `versions` are the inputs' from before that, since one
 * that was changed has lost its history. */
lk_status lk_function_record(const lk_function *function, const lk_tensor_list *inputs,
                             const uint64_t *versions, const lk_tensor_list *outputs, lk_tensor_list *out);

LK_END_C
