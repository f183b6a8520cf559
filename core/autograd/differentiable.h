/* A backward with create_graph records a graph of the gradients, so that they can be differentiated in turn.
 *
 * Such a backward calls each node type's `differentiable_backward` in place of its `backward`, with gradients
 * enabled, and refuses a node that has none. That function must compute with recorded ops only, must not
 * write to a gradient, and must not use the engine's buffers (the last three functions of graph.h). A saved
 * tensor has no history, so the function gives it one with the functions below. A tensor that forward derived
 * from an input, such as a mean, must be derived again, or its share of the second derivative is lost. */
#pragma once

#include "autograd/graph.h"

LK_BEGIN_C

/* These are lk_backward and lk_gradients with create_graph. The history of each `grad` holds a reference to
 * `token`, which may be NULL, so that the caller can tell when the last of those histories has gone. */
lk_status lk_backward_with_graph(lk_tensor *output, lk_tensor *gradient, bool retain_graph, lk_tensor *token);
lk_status lk_gradients_with_graph(lk_tensor *output, lk_tensor *gradient, bool retain_graph,
                                  const lk_tensor_list *inputs, lk_tensor_list *out);

/* Gives an alias of `value` whose gradient goes to one of the node's inputs. `value` holds that input's
 * values, in any dtype, and is usually a saved tensor. If it is NULL, so is the result. */
lk_status lk_node_input(const lk_node *node, int input, const lk_tensor *value, lk_tensor **out);
/* Does the same for one of the node's outputs. */
lk_status lk_node_output(lk_node *node, int output, const lk_tensor *value, lk_tensor **out);

/* Returns the shape of an input that needs a gradient. */
static inline const lk_shape *lk_node_input_shape(const lk_node *node, int input) {
  return &node->inputs[input].node->outputs[node->inputs[input].output].shape;
}

/* A linear map computes a new tensor from `x`, with gradients off. Of the node it may read only the state,
 * which must be plain data, and the saved tensors, which must be constants. */
typedef lk_status (*lk_linear_map)(const lk_node *node, lk_tensor *x, lk_tensor **out);

/* This is the differentiable backward of an op that is a linear map of one input. It applies `transpose` to
 * the gradient, and records a node whose backward is `forward`. */
lk_status lk_node_transpose(const lk_node *node, lk_linear_map forward, lk_linear_map transpose,
                            lk_tensor *grad, lk_tensor **out);

LK_END_C
