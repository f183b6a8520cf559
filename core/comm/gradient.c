#include "comm/gradient.h"

#include "autograd/differentiable.h"
#include "autograd/in_place.h"
#include "autograd/tally.h"
#include "base/heap.h"
#include "comm/work.h"
#include "ops/elementwise.h"
#include "tensor/copy.h"

#include <stdio.h>
#include <string.h>

/* A node's state describes its call. Only a backward makes a node of kind LK_REDUCE, and there it stands for
 * the sum on the root and zeros elsewhere. */
typedef struct call_state {
  lk_group *group;
  lk_collective_kind kind;
  bool averages;
  int root;
  uint64_t sequence;
  lk_site site;
  int64_t *rows; /* These are each member's rows in the whole tensor, or NULL if the call has no parts. */
  char subject[sizeof((lk_descriptor *)0)->purpose]; /* This is the purpose of the call. */
} call_state;

static lk_collective_kind dual_of(lk_collective_kind kind) {
  switch (kind) {
  case LK_ALL_GATHER: return LK_REDUCE_SCATTER;
  case LK_REDUCE_SCATTER: return LK_ALL_GATHER;
  case LK_BROADCAST: return LK_REDUCE;
  case LK_REDUCE: return LK_BROADCAST;
  default: return kind;
  }
}

static lk_status keep_rows(call_state *state, const int64_t *rows) {
  state->rows = NULL;
  if (!rows) return LK_OK;
  LK_TRY(LK_NEW(state->rows, state->group->size));
  memcpy(state->rows, rows, (size_t)state->group->size * sizeof *rows);
  return LK_OK;
}

static void destroy(lk_node *node) { free(((call_state *)node->state)->rows); }

/* Backward */

/* Makes the call on `x`, which it does not change. */
static lk_status run(const call_state *call, lk_tensor *x, lk_tensor **out) {
  LK_NO_GRAD();
  bool is_in_place = lk_collective_is_in_place(call->kind), reduces = lk_collective_reduces(call->kind);
  if (is_in_place) LK_TRY(lk_tensor_duplicate(x, x->dtype, x->storage->device, out));
  lk_request request = {.kind = call->kind,
                        .tensor = is_in_place ? *out : x,
                        .op = call->averages && reduces ? LK_AVG : LK_SUM,
                        .peer = call->root,
                        .purpose = call->subject,
                        .rows = call->kind == LK_REDUCE_SCATTER ? call->rows : NULL,
                        .site = &call->site};
  LK_TRY(lk_collective(call->group, &request, is_in_place ? NULL : out));
  if (call->kind == LK_REDUCE && call->root != lk_job_rank())
    return lk_tensor_fill(*out, lk_scalar_integer(0));
  return call->averages && !reduces ? LK_APPLY(div, out, LK_TENSOR(*out), LK_INTEGER(call->group->size))
                                    : LK_OK;
}

static lk_status backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into);

static const lk_node_type dual_type = {"collective", sizeof(call_state), .backward = backward,
                                       .differentiable_backward = backward, .destroy = destroy};

static lk_status new_node(const lk_node_type *type, const lk_group *group, lk_collective_kind kind,
                          lk_tensor *input, lk_node **out) {
  LK_TRY(lk_node_new(type, &input, 1, 1, out));
  (*out)->name = lk_collective_name(kind);
  (*out)->communicates = true;
  (*out)->group = group;
  return LK_OK;
}

static lk_status backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const call_state *state = node->state;
  /* The weighing of means asks for an all_reduce's factor. It supposes that every rank has this gradient, and
   * leaves a mean alone if they turn out not to. */
  if (lk_node_is_in_dry_run(node))
    return LK_APPLY(mul, &into[0], LK_TENSOR(grad[0]), LK_INTEGER(state->averages ? 1 : state->group->size));

  call_state dual = *state;
  dual.kind = dual_of(state->kind);
  /* The purpose has the call's number, so that the backwards of two similar calls cannot pair. */
  snprintf(dual.subject, sizeof dual.subject, "the backward of %.54s (call %u)", state->subject,
           (unsigned)state->sequence + 1);
  LK_TRY(run(&dual, grad[0], &into[0]));
  LK_TRY(lk_tensor_reshaped(into[0], lk_node_input_shape(node, 0), &into[0]));
  if (!lk_graph_needed(grad, 1)) return LK_OK;

  lk_node *recorded = NULL;
  LK_TRY(new_node(&dual_type, dual.group, dual.kind, grad[0], &recorded));
  lk_node_attach(recorded, 0, into[0]);
  lk_node_release(recorded);
  *(call_state *)recorded->state = dual;
  return keep_rows(recorded->state, dual.rows);
}

static lk_status refuse_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  (void)grad, (void)into;
  const call_state *state = node->state;
  return LK_FAIL(LK_ERROR_AUTOGRAD,
                 "%s at %s has no gradient%s. Detach its input, or write it as a custom function", node->name,
                 state->site.text,
                 lk_collective_reduces(state->kind) ? " unless its op is \"sum\" or \"avg\"" : "");
}

/* Forward */

static bool has_dual(const lk_request *request) {
  lk_collective_kind kind = request->kind;
  if (kind == LK_ALL_REDUCE || kind == LK_REDUCE_SCATTER)
    return request->op == LK_SUM || request->op == LK_AVG;
  return kind == LK_ALL_GATHER || kind == LK_BROADCAST || kind == LK_ALL_TO_ALL;
}

/* An in-place call that gets no node marks its tensor as changed in a way that autograd cannot follow. */
static bool needs_node(const lk_request *request) {
  lk_collective_kind kind = request->kind;
  if (!lk_graph_needed(&request->tensor, 1) || request->output || kind == LK_BARRIER) return false;
  if (!lk_collective_is_in_place(kind)) return kind != LK_SCATTER || request->peer == lk_job_rank();
  return has_dual(request) && lk_in_place_is_recordable(request->tensor);
}

/* The node is made as the call starts, and not as it ends, because the engine runs nodes in reverse order of
 * their creation, and every rank must issue the backward collectives in one order. */
static lk_status make_node(const lk_group *group, const lk_request *request, lk_node **out) {
  static const lk_node_type refusing_type = {"collective", sizeof(call_state), .backward = refuse_backward,
                                             .differentiable_backward = refuse_backward, .destroy = destroy};
  if (!needs_node(request)) return LK_OK;
  bool recorded = false;
  if (lk_collective_is_in_place(request->kind))
    LK_TRY(lk_in_place_check(request->tensor, NULL, 0, &recorded));
  LK_TRY(
      new_node(has_dual(request) ? &dual_type : &refusing_type, group, request->kind, request->tensor, out));
  (*out)->is_linear = request->kind == LK_ALL_REDUCE;
  return LK_OK;
}

static void describe(lk_node *node, const lk_work *work) {
  const lk_descriptor *call = &work->call;
  call_state *state = node->state;
  *state = (call_state){work->group, call->kind, call->op == LK_AVG, call->peer, work->sequence, call->site};
  snprintf(state->subject, sizeof state->subject, "%s", call->purpose[0] ? call->purpose : node->name);
}

/* The tensor takes its new history at once, since nothing may read it before the wait. */
static lk_status start_in_place(lk_group *group, const lk_request *request, lk_differentiable *call) {
  {
    LK_NO_GRAD(); /* The call would otherwise mark the tensor as one that autograd cannot follow. */
    LK_TRY(lk_collective_start(group, request, &call->work));
  }
  describe(call->node, call->work);
  LK_TRY(lk_in_place_record(request->tensor, call->node));
  lk_node_release(call->node);
  call->node = NULL;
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

static lk_status start(lk_group *group, const lk_request *request, lk_differentiable *call) {
  LK_TRY(make_node(group, request, &call->node));
  if (call->node && lk_collective_is_in_place(request->kind)) return start_in_place(group, request, call);
  LK_TRY(lk_collective_start(group, request, &call->work));
  return request->output ? mark_given_output(request, call->work) : LK_OK;
}

lk_status lk_differentiable_start(lk_group *group, const lk_request *request, lk_differentiable *out) {
  *out = (lk_differentiable){0};
  lk_status status = start(group, request, out);
  if (status != LK_OK) lk_differentiable_release(out);
  return status;
}

lk_status lk_differentiable_wait(lk_differentiable *call, lk_tensor **result) {
  LK_TRY(lk_work_wait(call->work, NULL));
  if (call->node && call->work->output) {
    describe(call->node, call->work);
    LK_TRY(keep_rows(call->node->state, call->work->rows));
    lk_node_attach(call->node, 0, call->work->output);
  }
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
