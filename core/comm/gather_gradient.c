/* The backward of all_gather. It sums what every rank's loss asks of a rank's rows, and the reducer then
 * averages, so that together they give the gradient of one process with no factor for the user to supply. */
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
  char subject[sizeof((lk_descriptor *)0)->purpose]; /* what the gather was for */
} gather_state;

static lk_status gather_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const gather_state *state = node->state;
  char purpose[sizeof state->subject]; /* the number keeps the backwards of two like gathers from pairing */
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

lk_status lk_work_record(lk_work *work, lk_tensor *input) {
  static const lk_node_type type = {"all_gather", sizeof(gather_state), .backward = gather_backward,
                                    .destroy = gather_destroy};
  static const lk_node_type refusing_type = {"collective", sizeof(gather_state), .backward = refuse_backward,
                                             .destroy = gather_destroy};
  if (!lk_graph_needed(&input, 1)) return LK_OK;
  LK_TRY(lk_node_new(work->call.kind == LK_ALL_GATHER ? &type : &refusing_type, &input, 1, 1, &work->node));
  work->node->name = lk_collective_name(work->call.kind);
  work->node->communicates = true;
  return LK_OK;
}

lk_status lk_work_attach(lk_work *work) {
  gather_state *state = work->node->state;
  *state = (gather_state){work->group, work->sequence, work->call.site, work->call.shape, NULL};
  snprintf(state->subject, sizeof state->subject, "%s",
           work->call.purpose[0] ? work->call.purpose : "all_gather");
  LK_TRY(LK_NEW(state->rows, work->group->size));
  memcpy(state->rows, work->rows, (size_t)work->group->size * sizeof *state->rows);
  lk_node_attach(work->node, 0, work->output);
  return LK_OK;
}
