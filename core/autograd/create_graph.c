/* This is one node's turn in a backward that records a graph (differentiable.h). It does what engine.c does,
 * but never writes to a gradient, since the new graph may have saved it. */
#include "autograd/differentiable.h"
#include "autograd/leaf.h"
#include "autograd/run.h"
#include "autograd/segment.h"
#include "base/trace.h"
#include "tensor/claim.h"
#include "tensor/copy.h"

/* The engine's own arithmetic is one kind of node. Its result is the sum of its inputs, each broadcast or
 * summed to the result's shape. Its state is NULL, or the token of the backward that left it in a `grad`. */

static lk_status sum_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into);

static void sum_destroy(lk_node *node) { lk_tensor_release(*(lk_tensor **)node->state); }

static const lk_node_type sum_type = {"gradient",
                                      sizeof(lk_tensor *),
                                      .backward = sum_backward,
                                      .differentiable_backward = sum_backward,
                                      .destroy = sum_destroy,
                                      .is_linear = true};

static lk_status sum_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  for (int i = 0; i < node->input_count; i++) {
    if (!lk_node_wants(node, i)) continue;
    const lk_shape *shape = lk_node_input_shape(node, i);
    if (lk_shape_expands_to(shape, &grad[0]->layout.shape)) {
      lk_tensor_share(grad[0], &into[i]); /* The engine does the summing. */
      continue;
    }
    lk_node *recorded = NULL;
    LK_TRY(lk_tensor_alias(grad[0], lk_layout_expand(&grad[0]->layout, shape), &into[i]));
    LK_TRY(lk_node_record(&sum_type, grad, 1, into[i], &recorded));
  }
  return LK_OK;
}

/* Gives a new dense tensor like the output: `grad`, plus `earlier` unless that is NULL. */
static lk_status record_sum(const lk_output *output, lk_tensor *grad, lk_tensor *earlier, lk_tensor **out) {
  LK_AUTO lk_tensor *sum = NULL;
  lk_node *node = NULL;
  LK_TRY(lk_gradient_conform(grad, &output->shape, output->dtype, output->device, &sum));
  if (!lk_tensor_is_exclusive(sum)) LK_TRY(lk_tensor_duplicate(sum, output->dtype, output->device, &sum));
  if (earlier) LK_TRY(lk_tensor_add(sum, earlier));
  LK_TRY(lk_node_record(&sum_type, (lk_tensor *[]){grad, earlier}, 2, sum, &node));
  return lk_tensor_move(&sum, out);
}

lk_status lk_run_copy_gradient(lk_edge edge, lk_tensor *grad, lk_tensor **out) {
  return record_sum(&edge.node->outputs[edge.output], grad, NULL, out);
}

static lk_status deliver(lk_edge edge, lk_tensor *grad) {
  const lk_output *output = &edge.node->outputs[edge.output];
  lk_tensor **total = grad_at(edge);
  bool conforms = lk_shape_equal(&grad->layout.shape, &output->shape) && grad->dtype == output->dtype &&
                  grad->storage->device == output->device;
  return conforms && !*total ? lk_tensor_share(grad, total) : record_sum(output, grad, *total, total);
}

static lk_status call_hooks(lk_node *node, lk_tensor **grads) {
  for (lk_hook *hook = node->hooks; hook; hook = hook->next) {
    const lk_output *output = &node->outputs[hook->output];
    lk_tensor **grad = &grads[hook->output];
    if (!*grad) continue;
    LK_AUTO lk_tensor *replacement = NULL;
    LK_TRY(record_sum(output, *grad, NULL, grad)); /* The hook may change its argument. */
    LK_TRY(hook->call(hook->id, *grad, &replacement, &hook->expired));
    lk_tensor *result = replacement ? replacement : *grad;
    LK_TRY(lk_output_check_hook_result(output, result));
    LK_TRY(record_sum(output, result, NULL, grad));
  }
  return LK_OK;
}

/* A gradient that nobody can read needs no history, and nothing would break the cycle that it made. */
static lk_status accumulate(const lk_run *run, lk_node *node, int index, lk_tensor *grad) {
  lk_output *output = &node->outputs[index];
  LK_AUTO lk_tensor *sum = NULL;
  LK_TRY(lk_claims_check_read(output->grad));
  LK_TRY(record_sum(output, grad, output->grad, &sum));
  if (lk_tensor_node(sum)) *(lk_tensor **)lk_tensor_node(sum)->state = lk_tensor_retain(run->token);
  if (!output->has_owner) LK_TRY(lk_tensor_alias(sum, sum->layout, &sum));
  return lk_output_replace_gradient(node, index, sum);
}

static lk_status propagate(lk_run *run, lk_node *node, lk_tensor **grads) {
  LK_TRACE("autograd", node->name);
  lk_tensor **results = run->scratch.items;
  if (node->segment) LK_TRY(lk_segment_restore(node));
  LK_TRY(lk_node_check_saved(node));
  LK_TRY(node->type->differentiable_backward(node, grads, results));
  for (int i = 0; i < node->input_count; i++) {
    if (results[i] && lk_node_wants(node, i)) LK_TRY(deliver(node->inputs[i], results[i]));
    lk_tensor_clear(&results[i]);
  }
  return LK_OK;
}

lk_status lk_run_differentiate(lk_run *run, const task *current) {
  lk_node *node = current->node;
  lk_tensor **grads = &run->grads.items[current->first_grad];
  bool is_leaf = lk_node_leaf(node), arrived = false;
  LK_TRY(call_hooks(node, grads));
  for (int i = 0; i < node->output_count; i++) {
    if (!grads[i]) continue;
    arrived = true;
    if (run->accumulates && (is_leaf || node->outputs[i].keeps_grad))
      LK_TRY(accumulate(run, node, i, grads[i]));
  }
  return arrived && current->runs && !is_leaf ? propagate(run, node, grads) : LK_OK;
}

lk_status lk_run_check_differentiable(const lk_run *run) {
  if (run->observers) {
    return LK_FAIL(
        LK_ERROR_AUTOGRAD,
        "create_graph cannot follow DDP's averaging of the gradients; take this rank's own from "
        "lk.autograd.grad(output, inputs, { create_graph = true }), and call backward on the final loss");
  }
  for (const task *current = run->tasks; current < run->tasks + run->task_count; current++) {
    const lk_node *node = current->node;
    if (current->runs) LK_TRY(lk_function_check_differentiable(node));
    if (!current->runs || lk_node_leaf(node) || node->type->differentiable_backward) continue;
    return LK_FAIL(LK_ERROR_AUTOGRAD,
                   "%s has no second derivative, so create_graph cannot go through it; write it with ops "
                   "that have one",
                   node->name);
  }
  return LK_OK;
}
