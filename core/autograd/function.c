/* A custom function is an op whose backward the caller supplies. */
#include "autograd/in_place.h"
#include "autograd/run.h"
#include "tensor/copy.h"

#include <stdio.h>

typedef struct function_state {
  lk_function function;
  char name[64];
} function_state;

static lk_status private_gradients(lk_node *node, lk_tensor *const *grad, lk_tensor_list *out) {
  LK_TRY(lk_tensor_list_new(node->output_count, out));
  for (int i = 0; i < node->output_count; i++) {
    const lk_output *output = &node->outputs[i];
    if (grad[i] && node->run->creates_graph)
      LK_TRY(lk_run_copy_gradient((lk_edge){node, i}, grad[i], &out->items[i]));
    else if (grad[i])
      LK_TRY(lk_tensor_duplicate(grad[i], output->dtype, output->device, &out->items[i]));
    else if (output->device)
      LK_TRY(lk_tensor_zeros(&output->shape, output->dtype, output->device, &out->items[i]));
  }
  return LK_OK;
}

static lk_status function_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const lk_function *function = &((function_state *)node->state)->function;
  LK_AUTO_LIST lk_tensor_list grad_outputs = {0};
  LK_AUTO_LIST lk_tensor_list grad_inputs = {0};
  LK_TRY(private_gradients(node, grad, &grad_outputs));
  LK_TRY(lk_tensor_list_new(node->input_count, &grad_inputs));
  bool creates_graph = node->run->creates_graph, last_use = !lk_run_retains_graph(node->run);
  LK_TRY(creates_graph
             ? function->differentiable_backward(function->id, node, &grad_outputs, &grad_inputs, last_use)
             : function->backward(function->id, &grad_outputs, &grad_inputs, last_use));

  for (int i = 0; i < node->input_count; i++) {
    lk_tensor *result = grad_inputs.items[i];
    if (!result || !lk_node_wants(node, i)) continue;
    const lk_shape *expected = &node->inputs[i].node->outputs[node->inputs[i].output].shape;
    LK_REQUIRE(lk_shape_expands_to(expected, &result->layout.shape),
               "function %s returned a gradient of shape %s for argument %d, which has shape %s", node->name,
               LK_SHAPE_TEXT(&result->layout.shape), i + 1, LK_SHAPE_TEXT(expected));
    LK_TRY(creates_graph ? lk_tensor_share(result, &into[i])
                         : lk_tensor_alias(result, result->layout, &into[i]));
  }
  return LK_OK;
}

static const lk_node_type function_type = {"function", sizeof(function_state), .backward = function_backward,
                                           .differentiable_backward = function_backward};

/* A backward that computes with what forward derived from the inputs would lose a part of the second
 * derivative in silence, so the caller must vouch for it. */
lk_status lk_function_check_differentiable(const lk_node *node) {
  if (node->type != &function_type || ((function_state *)node->state)->function.differentiable_backward)
    return LK_OK;
  return LK_FAIL(LK_ERROR_AUTOGRAD,
                 "function %s has no second derivative, so create_graph cannot go through it; if its "
                 "backward uses only ops on the gradients and on saved arguments and results, define it with "
                 "differentiable_backward = true",
                 node->name);
}

lk_status lk_function_record(const lk_function *function, const lk_tensor_list *inputs,
                             const uint64_t *versions, const lk_tensor_list *outputs, lk_tensor_list *out) {
  LK_TRY(lk_tensor_list_new(outputs->count, out));
  for (int64_t i = 0; i < outputs->count; i++) {
    if (outputs->items[i]) LK_TRY(lk_in_place_stand_in(outputs->items[i], &out->items[i]));
  }
  if (!lk_graph_needed(inputs->items, inputs->count)) return LK_OK;

  lk_node *node = NULL;
  LK_TRY(lk_node_new(&function_type, inputs->items, inputs->count, (int)outputs->count, &node));
  for (int i = 0; i < node->input_count; i++) {
    lk_tensor *input = inputs->items[i];
    if (input && lk_tensor_version(input) != versions[i])
      lk_in_place_opaque(input, "a custom function's forward");
  }
  function_state *state = node->state;
  state->function = *function;
  snprintf(state->name, sizeof state->name, "%s", function->name);
  node->name = state->function.name = state->name;
  node->communicates = function->communicates;
  for (int i = 0; i < node->output_count; i++) {
    if (out->items[i] && lk_dtype_is_floating(out->items[i]->dtype)) lk_node_attach(node, i, out->items[i]);
  }
  lk_node_release(node);
  return LK_OK;
}
