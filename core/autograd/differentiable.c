#include "autograd/differentiable.h"

#include <stddef.h>
#include <string.h>

static lk_status with_history(lk_edge edge, const lk_tensor *value, lk_tensor **out) {
  if (!value) return lk_tensor_share(NULL, out);
  LK_TRY(lk_tensor_alias(value, value->layout, out));
  if (!edge.node || !edge.node->outputs[edge.output].device) return LK_OK;
  edge.node->counted.references++;
  (*out)->history = (lk_history){.node = &edge.node->counted,
                                 .output = edge.output,
                                 .requires_grad = true,
                                 .rewrites = (*out)->storage->rewrites};
  return LK_OK;
}

lk_status lk_node_input(const lk_node *node, int input, const lk_tensor *value, lk_tensor **out) {
  return with_history(node->inputs[input], value, out);
}

lk_status lk_node_output(lk_node *node, int output, const lk_tensor *value, lk_tensor **out) {
  return with_history((lk_edge){node, output}, value, out);
}

/* Linear maps */

enum { MOST_STATE_WORDS = 48 };

typedef struct map_state {
  uint64_t original[MOST_STATE_WORDS]; /* This is first, so that the maps find it as the node's state. */
  lk_linear_map forward, transpose;
} map_state;

static lk_status map_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const map_state *state = node->state;
  return lk_node_transpose(node, state->forward, state->transpose, grad[0], &into[0]);
}

static const lk_node_type map_type = {"linear map", sizeof(map_state), .backward = map_backward,
                                      .differentiable_backward = map_backward};

lk_status lk_node_transpose(const lk_node *node, lk_linear_map forward, lk_linear_map transpose,
                            lk_tensor *grad, lk_tensor **out) {
  size_t bytes = node->type == &map_type ? offsetof(map_state, forward) : node->type->state_bytes;
  LK_REQUIRE(bytes <= offsetof(map_state, forward), "the state of %s is too large for a linear map",
             node->name);
  LK_AUTO lk_tensor *result = NULL;
  {
    LK_NO_GRAD();
    LK_TRY(transpose(node, grad, &result));
    LK_TRY(lk_tensor_alias(result, result->layout, &result)); /* The map may have returned its argument. */
  }
  lk_node *recorded = NULL;
  LK_TRY(lk_node_record(&map_type, &grad, 1, result, &recorded));
  if (!recorded) return lk_tensor_move(&result, out);
  map_state *state = recorded->state;
  memcpy(state->original, node->state, bytes);
  state->forward = transpose;
  state->transpose = forward;
  recorded->name = node->name;
  for (int slot = 0; slot < LK_MAX_SAVED; slot++) LK_TRY(lk_node_save(recorded, slot, node->saved[slot]));
  return lk_tensor_move(&result, out);
}
