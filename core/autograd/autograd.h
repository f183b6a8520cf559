/* Autograd does reverse-mode differentiation.
 *
 * A node is one op's entry in the graph, and an edge leads from it to the node of one input (graph.h).
 * A tensor's history is the node that made it. A leaf has no op behind it, and keeps its gradient (leaf.h).
 * A run is one backward pass, and a task is one node's part in a run (run.h).
 * An observer follows a run, as a reducer does (observer.h).
 * A segment is a checkpointed part of the forward pass, which backward recomputes (segment.h).
 * A tally says how many items a sum or a mean covers (tally.h), and a term is a sum or a mean that the loss
 * is made of (terms.h).
 *
 * A node holds the nodes of its inputs, and never a tensor with a history, so references form no cycle. Nodes
 * run in the reverse of the order in which they were made, so ranks that build the same graph issue their
 * collectives in the same order. A tensor that has changed since a node saved it makes backward fail. */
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
/* Returns the name of the op that made the tensor, or NULL for a leaf. */
const char *lk_tensor_origin(const lk_tensor *tensor);
/* Returns the base of a view, or NULL. The base is the original tensor behind the view, whose history an
 * in-place change rewrites. It is borrowed. */
lk_tensor *lk_tensor_base(const lk_tensor *tensor);
/* The version rises with every in-place change to the tensor's storage. */
uint64_t lk_tensor_version(const lk_tensor *tensor);

/* Returns the gradient, which is borrowed, or NULL. */
lk_tensor *lk_tensor_grad(const lk_tensor *tensor);
/* A NULL `grad` drops the gradient. */
lk_status lk_tensor_set_grad(lk_tensor *tensor, lk_tensor *grad);
/* Keeps the gradient of a tensor that is not a leaf. */
lk_status lk_tensor_retain_grad(lk_tensor *tensor);
/* Converts a leaf and its gradient in place, so that whoever holds it sees the change. */
lk_status lk_tensor_relocate(lk_tensor *leaf, lk_dtype dtype, lk_device *device, bool channels_last);

/* Adds to the gradient of every leaf. `gradient` may be NULL when `output` has one element. */
lk_status lk_backward(lk_tensor *output, lk_tensor *gradient, bool retain_graph);
/* Returns the gradients of `inputs` instead, with NULL for one that `output` does not depend on. */
lk_status lk_gradients(lk_tensor *output, lk_tensor *gradient, bool retain_graph,
                       const lk_tensor_list *inputs, lk_tensor_list *out);

/* Makes an alias with no history, for a backward to use later. */
lk_status lk_tensor_save(const lk_tensor *tensor, lk_tensor **out);
/* Gives the tensor memory of its own, if any of it has been saved or its elements overlap. Call this before a
 * write that no backward should see. */
lk_status lk_tensor_spare_saved(lk_tensor *tensor);

/* Calls `body`, and keeps none of the tensors that it makes for backward. Backward recomputes them instead,
 * by calling the body with `again` set. The recompute finds the tensors that the first call wrote to as they
 * were before that call, and its own writes are undone. The body must enable gradients, and repeat its random
 * numbers. */
typedef lk_status (*lk_segment_body)(int64_t id, bool again);
lk_status lk_checkpoint(lk_segment_body body, int64_t id);
bool lk_checkpoint_is_running(void);
/* Call this for each tensor that a body uses, so that backward can tell if it has changed or been replaced
 * since. */
lk_status lk_checkpoint_note_read(const lk_tensor *tensor);

/* A hook sees a tensor's whole gradient, and may change it or set `replacement`. It sets `expired` to be
 * removed. */
typedef lk_status (*lk_hook_function)(int64_t id, lk_tensor *grad, lk_tensor **replacement, bool *expired);
/* `id` is the caller's name for the hook. */
lk_status lk_tensor_add_hook(lk_tensor *tensor, lk_hook_function call, int64_t id);

struct lk_node;

/* A custom function is an op whose backward the caller supplies. */
typedef struct lk_function {
  const char *name;
  bool communicates; /* its backward may call a collective */
  int64_t id;
  /* Every gradient of a floating-point output is present, and may be overwritten. */
  lk_status (*backward)(int64_t id, const lk_tensor_list *grad_outputs, lk_tensor_list *grad_inputs,
                        bool last_use);
  /* Under create_graph this is called instead, and may be NULL. It is lent the node (differentiable.h). */
  lk_status (*differentiable_backward)(int64_t id, struct lk_node *node, const lk_tensor_list *grad_outputs,
                                       lk_tensor_list *grad_inputs, bool last_use);
} lk_function;

/* Gives aliases of `outputs`, which were computed from `inputs` with gradients off, that lead back through
 * the function. Entries of either list may be NULL. `versions` are the inputs' from before that, since one
 * that was changed has lost its history. */
lk_status lk_function_record(const lk_function *function, const lk_tensor_list *inputs,
                             const uint64_t *versions, const lk_tensor_list *outputs, lk_tensor_list *out);

LK_END_C
