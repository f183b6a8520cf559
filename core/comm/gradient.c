#include "comm/gradient.h"

#include "autograd/graph.h"
#include "base/heap.h"
#include "comm/work.h"
#include "tensor/copy.h"

#include <stdio.h>
#include <string.h>

typedef struct gather_state {
  lk_group *group;
  uint64_t sequence;
  lk_site site;
  lk_shape shape;
  int64_t *rows;
  char subject[sizeof((lk_descriptor *)0)->purpose]; /* This is the purpose of the gather. */
} gather_state;

static lk_status gather_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const gather_state *state = node->state;
  /* The purpose has the gather's number, so that the backwards of two similar gathers cannot pair. */
  char purpose[sizeof state->subject];
  snprintf(purpose, sizeof purpose, "the backward of %.54s (call %u)", state->subject,
           (unsigned)state->sequence + 1);
  lk_request request = {.kind = LK_REDUCE_SCATTER,
                        .tensor = grad[0],
                        .op = LK_SUM,
                        .purpose = purpose,
                        .rows = state->rows,
                        .site = &state->site};
  LK_TRY(lk_collective(state->group, &request, &into[0]));
  return lk_tensor_reshaped(into[0], &state->shape, &into[0]);
}

static void gather_destroy(lk_node *node) { free(((gather_state *)node->state)->rows); }

static lk_status refuse_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  (void)grad, (void)into;
  return LK_FAIL(
      LK_ERROR_AUTOGRAD,
      "%s at %s has no gradient: only all_gather does. Detach its input, or write it as a custom function",
      node->name, ((const gather_state *)node->state)->site.text);
}

/* Returns whether the call makes a new tensor from this rank's input. An in-place call needs no node, because
 * it marks its tensor as changed in a way that autograd cannot follow. */
static bool makes_result_from_input(const lk_request *request) {
  if (!request->tensor || request->output || request->kind == LK_BARRIER ||
      lk_collective_is_in_place(request->kind))
    return false;
  return request->kind != LK_SCATTER || request->peer == lk_job_rank();
}

/* The node is made as the call starts, and not as it ends, because the engine runs nodes in reverse order of
 * their creation, and every rank must issue the backward collectives in one order. */
static lk_status make_node(const lk_group *group, const lk_request *request, lk_node **out) {
  static const lk_node_type type = {"all_gather", sizeof(gather_state), .backward = gather_backward,
                                    .destroy = gather_destroy};
  static const lk_node_type refusing_type = {"collective", sizeof(gather_state), .backward = refuse_backward,
                                             .destroy = gather_destroy};
  lk_tensor *input = request->tensor;
  if (!makes_result_from_input(request) || !lk_graph_needed(&input, 1)) return LK_OK;
  LK_TRY(lk_node_new(request->kind == LK_ALL_GATHER ? &type : &refusing_type, &input, 1, 1, out));
  (*out)->name = lk_collective_name(request->kind);
  (*out)->communicates = true;
  (*out)->group = group;
  return LK_OK;
}

static lk_status attach_node(lk_node *node, const lk_work *work) {
  gather_state *state = node->state;
  *state = (gather_state){work->group, work->sequence, work->call.site, work->call.shape, NULL};
  snprintf(state->subject, sizeof state->subject, "%s",
           work->call.purpose[0] ? work->call.purpose : "all_gather");
  LK_TRY(LK_NEW(state->rows, work->group->size));
  memcpy(state->rows, work->rows, (size_t)work->group->size * sizeof *state->rows);
  lk_node_attach(node, 0, work->output);
  return LK_OK;
}

static lk_status refuse_given_output(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  (void)grad, (void)into;
  return LK_FAIL(
      LK_ERROR_AUTOGRAD,
      "all_gather_into_tensor at %s has no gradient. Use all_gather, which has, or detach its input",
      ((const lk_site *)node->state)->text);
}

/* The node leads nowhere, so an output that is filled in every step keeps no graph alive. A parameter that is
 * filled stays a parameter. */
static lk_status mark_given_output(const lk_request *request, const lk_work *work) {
  static const lk_node_type type = {"all_gather_into_tensor", sizeof(lk_site),
                                    .backward = refuse_given_output};
  lk_tensor *output = request->output, *base = lk_tensor_base(output) ? lk_tensor_base(output) : output;
  if (!lk_graph_needed(&request->tensor, 1) || lk_tensor_requires_grad(base)) return LK_OK;
  lk_node *node = NULL;
  LK_TRY(lk_node_new(&type, NULL, 0, 1, &node));
  *(lk_site *)node->state = work->call.site;
  lk_node_attach(node, 0, output);
  lk_node_release(node);
  return LK_OK;
}

lk_status lk_differentiable_start(lk_group *group, const lk_request *request, lk_differentiable *out) {
  *out = (lk_differentiable){0};
  lk_status status = make_node(group, request, &out->node);
  if (status == LK_OK) status = lk_collective_start(group, request, &out->work);
  if (status == LK_OK && request->output) status = mark_given_output(request, out->work);
  if (status != LK_OK) lk_differentiable_release(out);
  return status;
}

lk_status lk_differentiable_wait(lk_differentiable *call, lk_tensor **result) {
  LK_TRY(lk_work_wait(call->work, NULL));
  if (call->node && call->work->output) LK_TRY(attach_node(call->node, call->work));
  lk_node_release(call->node);
  call->node = NULL;
  return result ? lk_tensor_share(call->work->output, result) : LK_OK;
}

void lk_differentiable_release(lk_differentiable *call) {
  lk_work_release(call->work);
  lk_node_release(call->node);
  *call = (lk_differentiable){0};
}

lk_status lk_differentiable_collective(lk_group *group, const lk_request *request, lk_tensor **result) {
  lk_differentiable call;
  LK_TRY(lk_differentiable_start(group, request, &call));
  lk_status status = lk_differentiable_wait(&call, result);
  lk_differentiable_release(&call);
  return status;
}
